"""Example inputs from .npy and .npz files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from patcher.errors import UsageError, summarize


def read_arrays(paths: Sequence[str]) -> Any:
    """A tuple of tensors, or keywords if the one file is an .npz with named arrays."""
    named: list[tuple[str, torch.Tensor]] = []
    for path in paths:
        try:
            content = np.load(path, allow_pickle=False)
            arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
            named += [(name, _tensor(array)) for name, array in arrays.items()]
        except Exception as error:
            raise UsageError(f"cannot read arrays from {path}: {summarize(error)}") from error
    if any(name.startswith("arr_") for name, _ in named):
        return tuple(tensor for _, tensor in named)
    return dict(named)


def _tensor(array: np.ndarray) -> torch.Tensor:
    # NumPy makes float64 unless told otherwise, and nearly every model is float32.
    dtype = np.float32 if array.dtype == np.float64 else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))
