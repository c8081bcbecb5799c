"""Selections, whose size follows the values."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.counts.places import MOST_UNBOUNDED
from patcher.counts.suppression import survivors
from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.onnx.choices import assume
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import is_known

_BOUND = f"of more than {MOST_UNBOUNDED:,} elements, as many as the examples suggest"
_MOST_BOXES, _MOST_PAIRS = 512, 1 << 22
_LOWEST = -1e30


@reads("NonZero", limits=_BOUND)
def nonzero(x: Tensor) -> Tensor:
    return torch.atleast_1d(x).nonzero().T


@reads("Compress", limits=_BOUND)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition.nonzero()[:, 0])


@reads("Unique", limits="some thousands of elements, as all pairs are compared")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> Any:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.ndim)
    places = torch.arange(x.shape[axis])
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1).float()
    signs = (rows[:, None] - rows).sign()
    first = (1 - signs.abs().amax(2)).argmax(1)
    is_first = first == places
    if sorted:  # by the first column in which two rows differ
        is_after = signs.gather(2, signs.abs().argmax(2, keepdim=True))[..., 0] > 0
    else:
        is_after = first[:, None] > places
    ranks = (is_after & is_first).sum(1)
    hits, is_used = (places[:, None] == ranks).float(), places < is_first.sum()
    found = hits.argmax(1)[is_used]
    return x.index_select(axis, found), found, ranks, hits.sum(1).long()[is_used]


@reads(
    "NonMaxSuppression",
    chooses=True,
    limits=f"the best {_MOST_BOXES} boxes of a class, and fewer with over 16 classes",
)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: int = 0,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    images, classes, size = scores.shape
    if not is_fixed(images, classes):
        raise Unsupported("it needs a fixed number of images and of classes")
    room = min(_MOST_BOXES, math.isqrt(_MOST_PAIRS // int(images * classes)))
    floor = _LOWEST if least is None else least.reshape(())
    is_candidate, taken = scores > floor, torch.sym_min(size, room)
    order = scores.topk(taken).indices if not is_known(scores) else _best(scores, taken)
    ranked = boxes.gather(1, order.reshape(images, -1, 1).expand(-1, -1, 4))
    corners = _corners(ranked.reshape(images * classes, -1, 4), center_point_box)
    threshold = 0 if overlap is None else overlap.reshape(())
    candidates = is_candidate.sum(2).reshape(-1, 1, 1)
    kept, is_unsettled = survivors(*corners, threshold, (torch.arange(taken) < candidates).float())
    is_short = (candidates > taken) & (kept.sum(2, keepdim=True) < min(most, 1 << 24))
    assume(f"the best {room} boxes of each class settle the choice", is_short | is_unsettled)
    return _listed(kept[:, 0].long(), order.flatten(0, 1), int(classes), most)


def _best(scores: Tensor, count: Any) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _corners(boxes: Tensor, are_centred: int) -> tuple[Tensor, Tensor]:
    first, second = boxes.chunk(2, -1)
    if are_centred:
        return first - second * 0.5, first + second * 0.5
    return torch.minimum(first, second), torch.maximum(first, second)


def _listed(kept: Tensor, order: Tensor, classes: int, most: int) -> Tensor:
    """The image, the class and the box of the first `most` that each row keeps."""
    rows, each = kept.shape[0], torch.sym_min(kept.shape[1], max(most, 1))
    ranks = (kept.cumsum(1)[:, None] <= torch.arange(each)[:, None]).sum(2)
    boxes = order.gather(1, ranks.clamp(max=kept.shape[1] - 1))
    counts = kept.sum(1).clamp(max=min(most, 1 << 24))
    ends, places = counts.cumsum(0), torch.arange(rows * each)
    row = torch.searchsorted(ends, places, right=True).clamp(max=rows - 1)
    column = (places - (ends - counts)[row]).clamp(max=each - 1)
    listed = torch.stack([row // classes, row % classes, boxes[row, column]], 1)
    return listed[places < counts.sum()]
