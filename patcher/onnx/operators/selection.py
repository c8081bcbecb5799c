"""Selections, whose size follows the values. Their results are padded."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.counts.places import LEAST_BOUND, MOST_UNBOUNDED, owners
from patcher.counts.suppression import survivors
from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.onnx.choices import assume, bounded
from patcher.onnx.operators.registry import reads
from patcher.onnx.padded import Coordinates, Count, Padded, counts_of, filled
from patcher.onnx.values import as_tensor, is_known

_SELECTION: dict[str, Any] = {"chooses": True, "takes_padded": True}
_BOUND = f"of more than {MOST_UNBOUNDED:,} elements, as many as the examples suggest"
_MOST_BOXES, _MOST_PAIRS = 512, 1 << 22
_LOWEST = -1e30


def _places(chosen: Tensor) -> tuple[Tensor, Count]:
    """Where a flat mask is true, in order."""
    is_long = is_fixed(size := chosen.shape[0]) and size > MOST_UNBOUNDED
    count = bounded(chosen.sum, is_long, LEAST_BOUND) or Count(chosen.sum(), size)
    return owners(chosen.cumsum(0), count.bound), count


@reads("NonZero", **_SELECTION, limits=_BOUND)
def nonzero(x: Any) -> Any:
    if is_known(x):
        return torch.atleast_1d(x).nonzero().T
    x = torch.atleast_1d(as_tensor(filled(x)))
    places, count = _places(x.flatten().bool())
    rest, rows = places, []
    for size in reversed(x.shape[1:]):
        rows.append(rest % size)
        rest = rest // size
    return Coordinates(torch.stack([rest, *rows[::-1]]), {1: count}, x.bool(), places)


@reads("Compress", **_SELECTION, limits=_BOUND)
def compress(x: Any, condition: Any, *, axis: int | None = None) -> Any:
    if counts_of(x).keys() - {(axis or 0) % x.ndim}:
        raise Unsupported("another axis of its input has a size that follows the values")
    x, condition = as_tensor(filled(x)), filled(condition)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.ndim)
    if is_known(condition):
        return x.index_select(axis, condition.nonzero()[:, 0])
    places, count = _places(condition)
    return Padded(x.index_select(axis, places), {axis: count})


@reads("Unique", chooses=True, limits="some thousands of elements, as all pairs are compared")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> Any:
    is_constant = is_known(x)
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
    hits = (places[:, None] == ranks).float()
    found, count = hits.argmax(1), Count(is_first.sum(), x.shape[axis])
    values = Padded(x.index_select(axis, found), {axis: count})
    results = values, Padded(found, {0: count}), ranks, Padded(hits.sum(1).long(), {0: count})
    if is_constant:
        return tuple(y.trimmed() if isinstance(y, Padded) else y for y in results)
    return results


@reads(
    "NonMaxSuppression",
    **_SELECTION,
    limits=f"the best {_MOST_BOXES} boxes of a class, and fewer with over 16 classes",
)
def suppress(
    boxes: Any,
    scores: Any,
    most: int = 0,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Padded:
    boxes, scores = filled(boxes), filled(scores, _LOWEST)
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


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _corners(boxes: Tensor, are_centred: int) -> tuple[Tensor, Tensor]:
    first, second = boxes.chunk(2, -1)
    if are_centred:
        return first - second * 0.5, first + second * 0.5
    return torch.minimum(first, second), torch.maximum(first, second)


def _listed(kept: Tensor, order: Tensor, classes: int, most: int) -> Padded:
    """The image, the class and the box of the first `most` that each row keeps."""
    rows, each = kept.shape[0], torch.sym_min(kept.shape[1], max(most, 1))
    ranks = (kept.cumsum(1)[:, None] <= torch.arange(each)[:, None]).sum(2)
    boxes = order.gather(1, ranks.clamp(max=kept.shape[1] - 1))
    counts = kept.sum(1).clamp(max=min(most, 1 << 24))
    ends, places = counts.cumsum(0), torch.arange(rows * each)
    row = torch.searchsorted(ends, places, right=True).clamp(max=rows - 1)
    column = (places - (ends - counts)[row]).clamp(max=each - 1)
    listed = torch.stack([row // classes, row % classes, boxes[row, column]], 1)
    return Padded(listed, {0: Count(counts.sum(), rows * each)})
