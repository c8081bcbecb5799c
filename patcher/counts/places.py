"""Selection in tensors of fixed size, for PyTorch's operators and for ONNX's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed

MOST_UNBOUNDED = 4096  # elements that can all be selected; more get a bound from the examples
LEAST_BOUND = 1024
MOST_ROUNDS = 24
_MOST_SEARCHED = 128  # in one step


def owners(totals: Tensor, wanted: Any) -> Tensor:
    """For each of `wanted` places in a row, the first of the running `totals` that passes it."""
    size, places = totals.shape[0], torch.arange(wanted)
    if not is_fixed(size) or size <= _MOST_SEARCHED:
        return torch.searchsorted(totals, places, right=True).clamp(max=size - 1)
    width = math.isqrt(size)  # first the block, and then the place in it
    blocks = F.pad(totals, (0, -size % width), value=1 << 24).reshape(-1, width)
    block = torch.searchsorted(blocks[:-1, -1].contiguous(), places, right=True)
    found = block * width + (blocks.index_select(0, block) <= places[:, None]).sum(1)
    return found.clamp(max=size - 1)


def overlapping(low: Tensor, high: Tensor, threshold: Any) -> Tensor:
    """Whether each box, of corners `low` and `high`, shares too much with each later one."""
    shared: Any = None
    for start, end in zip(low.chunk(2, -1), high.chunk(2, -1), strict=True):
        side = (torch.minimum(end, end.mT) - torch.maximum(start, start.mT)).relu()
        shared = side if shared is None else shared * side
    allowed = (high - low).prod(-1, keepdim=True).relu() * (threshold / (1 + threshold))
    return (shared - allowed - allowed.mT).sign().relu().triu(1)


def survivors(beats: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """The greedy choice, as a row of 0 and 1, and where it has not settled.

    It is the one set in which a box stays unless a better one of the set overlaps it. Each round of
    that rule settles at least one more box, and mostly all.
    """
    size, kept, before = beats.shape[-1], is_open, is_open
    for _ in range(min(size, MOST_ROUNDS) if is_fixed(size) else MOST_ROUNDS):
        before, kept = kept, (is_open - kept @ beats).relu()
    return kept, before != kept
