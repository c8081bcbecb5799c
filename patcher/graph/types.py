"""The type of a value in a graph. A size that varies is a `SymInt`."""

from dataclasses import dataclass

import torch
from torch import Tensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "TensorType":
        return TensorType(tuple(tensor.shape), tensor.dtype)
