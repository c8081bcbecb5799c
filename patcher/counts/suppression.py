"""Non-maximum suppression with no loop, for PyTorch's operator and for ONNX's."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from patcher.graph.marks import with_shortcut
from patcher.graph.sizes import is_fixed

MOST_ROUNDS = 24
_LEAST_BLOCK, _MOST_BLOCKS = 250, 4  # each block takes a hundred layers


def survivors(low: Tensor, high: Tensor, threshold: Any, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """The greedy choice among boxes from the best down, as a row of 0 and 1, and where it has not
    settled. `low` and `high` are their corners."""
    allowed = (high - low).prod(-1, keepdim=True).relu() * (threshold / (1 + threshold))
    boxes = torch.cat([low, high, allowed, is_open.mT], -1)
    kept, is_unsettled = with_shortcut("nms", _in_blocks, boxes).chunk(2, -2)
    return kept, is_unsettled != 0


def _in_blocks(boxes: Tensor) -> Tensor:
    """A block of boxes meets those that were kept before it just once, so only its own pairs are
    read in every round."""
    size, columns, is_open = boxes.shape[-2], boxes[..., :5].chunk(5, -1), boxes[..., 5:].mT
    count = min(max(size // _LEAST_BLOCK, 1), _MOST_BLOCKS) if is_fixed(size) else 1
    kept: list[Tensor] = []
    unsettled = []
    for start, end in pairwise(size * number // count for number in range(count + 1)):
        own, row = [x[..., start:end, :] for x in columns], is_open[..., start:end]
        if kept:
            row = row - torch.cat(kept, -1) @ _overlap([x[..., :start, :] for x in columns], own)
        is_later = torch.arange(end - start)[:, None] < torch.arange(end - start)
        before, after = _last_rounds(_overlap(own, own) * is_later, row.relu())
        kept.append(after)
        unsettled.append(before - after)
    return torch.cat([torch.cat(kept, -1), torch.cat(unsettled, -1)], -2)


def _overlap(rows: list[Tensor], columns: list[Tensor]) -> Tensor:
    """1.0 where two boxes share more than their parts of the threshold allow."""
    a, b = rows, [x.mT for x in columns]
    wide, high = (
        (torch.minimum(a[n + 2], b[n + 2]) - torch.maximum(a[n], b[n])).relu() for n in (0, 1)
    )
    return (wide * high - a[4] - b[4]).sign().relu()


def _last_rounds(beats: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """The greedy choice is the one set in which a box stays unless a better one of the set overlaps
    it. Each round of that rule settles at least one more box, and mostly all."""
    size, kept, before = beats.shape[-1], is_open, is_open
    for _ in range(min(size, MOST_ROUNDS) if is_fixed(size) else MOST_ROUNDS):
        before, kept = kept, (is_open - kept @ beats).relu()
    return before, kept
