"""Checks, for every net that pnnx makes in a run, that `Net` would write the same bytes."""

import filecmp
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock


def checked_round_trips() -> AbstractContextManager[Any]:
    from patcher.net.net import Net

    read = Net.read

    def read_and_check(param: Path, weights: Path) -> Net:
        net = read(param, weights)
        with tempfile.TemporaryDirectory() as folder:
            copies = Path(folder, "param"), Path(folder, "bin")
            net.write(*copies)
            for original, copy in zip((param, weights), copies, strict=True):
                assert filecmp.cmp(original, copy, shallow=False), (
                    f"{original} is written differently"
                )
        return net

    return mock.patch.object(Net, "read", read_and_check)
