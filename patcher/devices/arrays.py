"""Lists of arrays on disk, where they pass between processes and take up no memory."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

Arrays = Sequence[np.ndarray]


def write_arrays(path: Path | str, arrays: Arrays) -> Path:
    with Path(path).open("wb") as file:
        np.savez(file, *arrays)
    return Path(path)


def read_arrays(path: Path | str) -> list[np.ndarray]:
    with np.load(path) as stored:
        return list(stored.values())
