"""Selection in tensors of fixed size, for PyTorch's operators and for ONNX's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed

MOST_UNBOUNDED = 4096  # elements that can all be selected; more get a bound from the examples
LEAST_BOUND = 1024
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
