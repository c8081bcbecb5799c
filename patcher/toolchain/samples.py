"""Calibration samples, which wait on disk so that memory does not grow with their number."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np


def write_sample(path: Path, arrays: Mapping[str, np.ndarray]) -> Path:
    path.write_bytes(pickle.dumps(dict(arrays)))
    return path


def read_sample(path: Path) -> dict[str, np.ndarray]:
    return pickle.loads(path.read_bytes())
