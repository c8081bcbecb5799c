"""mambapy."""

from typing import Any

from torch import Tensor

from patcher import module_patch, selective_scan


@module_patch(
    "mambapy.mamba:MambaBlock.selective_scan",
    "mambapy.mamba:MambaBlock.selective_scan_seq",
    "mambapy.vim:VMambaBlock.selective_scan",
    "mambapy.vim:VMambaBlock.selective_scan_seq",
    why="its scans fix the length, and one of them is a loop over it",
)
def mambapy_scan(
    block: Any, x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    return selective_scan(x.mT, delta.mT, A, B.mT, C.mT, D).mT
