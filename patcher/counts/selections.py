"""The operators whose results are sized by values, each written with one list of places."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from patcher.counts.padded import Padded
from patcher.counts.places import LEAST_BOUND, MOST_UNBOUNDED, owners
from patcher.counts.suppression import MOST_ROUNDS, survivors
from patcher.graph.claims import assume
from patcher.graph.marks import marked
from patcher.graph.operators import masks_among
from patcher.graph.sizes import is_fixed, is_one

_MOST_BOXES = 5000


class Selector(Protocol):
    def places(self, find: Callable[..., tuple[Tensor, Tensor | None]], *operands: Any) -> Tensor:
        """A list whose length is a new count. `find` gives it, padded, and any count.

        It takes this object, and the operands as `Padded`. Equal calls share their count.
        """

    def bound_for(self, count: Tensor, least: int = 0, most: Any = None) -> Any:
        """A size that the count is assumed to stay within. It cannot pass `most`."""

    def last_of(self, size: Any) -> Any:
        """The last place along an axis of this size, with its padding."""

    def is_constant(self, padded: Tensor) -> bool: ...


def _of_mask(selector: Selector, mask: Padded) -> tuple[Tensor, Tensor]:
    totals = mask.filled(0).bool().flatten().cumsum(0)
    bound, count = totals.shape[0], totals[-1]
    if not is_fixed(bound) or bound > MOST_UNBOUNDED:
        bound = selector.bound_for(count, LEAST_BOUND, bound)
    places = owners(totals, bound)
    if mask.axes - {0}:  # they count the padding too
        real = Padded(torch.ones_like(mask.data, dtype=torch.int64), mask.shape, mask.counts)
        places = (real.filled(0).flatten().cumsum(0) - 1).index_select(0, places)
    return places, count


def _of_repeats(selector: Selector, repeats: Padded, size: Any) -> tuple[Tensor, Tensor | None]:
    totals = repeats.filled(0).cumsum(0)
    return owners(totals, size or selector.bound_for(totals[-1])), None if size else totals[-1]


@marked("nms")
def _of_boxes(selector: Selector, boxes: Padded, scores: Padded, overlap: float) -> Any:
    size, count = scores.data.shape[0], scores.length(0)
    if size > _MOST_BOXES:
        size = _MOST_BOXES
        assume(torch.as_tensor(count <= size), f"at most {size:,} boxes go into nms")
    order = torch.arange(size)
    if not selector.is_constant(scores.data) or (scores.data.diff() > 0).any():
        order = scores.filled(-math.inf).topk(size).indices
    ranked = boxes.filled(0).float().index_select(0, order)
    is_open = (torch.arange(size) < count).float()[None]
    kept, is_unsettled = survivors(ranked[:, :2], ranked[:, 2:], overlap, is_open)
    if not is_fixed(size) or size > MOST_ROUNDS:
        assume(~is_unsettled, f"no chain of overlapping boxes is {MOST_ROUNDS} long")
    totals = (kept[0] > 0).cumsum(0)
    return order.index_select(0, owners(totals, size)), totals[-1]


def _coordinates(selector: Selector, x: Tensor) -> list[Tensor]:
    rest, found = selector.places(_of_mask, x), []
    for size in reversed(x.shape[1:]):
        found.append(rest % size)
        rest = rest // size
    return [rest, *found[::-1]]


def _spelt_out(selector: Selector, indices: list[Tensor | None]) -> list[Tensor | None]:
    return [
        y
        for x in indices
        for y in (_coordinates(selector, x) if x is not None and masks_among([x]) else [x])
    ]


def _index(selector: Selector, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    (axis, mask), *others = ((n, each) for n, each in enumerate(indices) if each is not None)
    if others:
        return torch.ops.aten.index(x, _spelt_out(selector, indices))
    return x.flatten(axis, axis + mask.ndim - 1).index_select(axis, selector.places(_of_mask, mask))


def puts_one_for_each(x: Tensor, indices: list[Any], values: Tensor, *_: Any) -> bool:
    """Whether `x[mask] = values` gives each selected place a value of its own."""
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    after = x.ndim - given[0][0] - given[0][1].ndim
    return len(given) > 1 or (values.ndim > after and not is_one(values.shape[-1 - after]))


def _index_put(
    selector: Selector, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    (axis, mask), *others = ((n, each) for n, each in enumerate(indices) if each is not None)
    if others:
        return torch.ops.aten.index_put(x, _spelt_out(selector, indices), values, accumulate)
    after = x.ndim - axis - mask.ndim
    turns = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    new = values.index_select(
        -1 - after, turns.clamp(max=selector.last_of(values.shape[-1 - after]))
    )
    new = new.unflatten(-1 - after, mask.shape)
    mask = mask.bool().reshape(*mask.shape, *[1] * after)
    return torch.where(mask, x + new if accumulate else new, x)


def _masked_select(selector: Selector, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (x, mask) if x.shape == mask.shape else torch.broadcast_tensors(x, mask)
    return _index(selector, x, [mask])


def _repeat_interleave(
    selector: Selector, x: Tensor, repeats: Any = None, dim: Any = None, output_size: Any = None
) -> Tensor:
    if repeats is None:
        return selector.places(_of_repeats, x, output_size)
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return x.index_select(
        dim, selector.places(_of_repeats, repeats.expand(x.shape[dim]), output_size)
    )


SELECTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("nonzero", "argwhere"), lambda *args: torch.stack(_coordinates(*args), 1)),
    **dict.fromkeys(("nonzero_numpy", "where"), _coordinates),
    "index": _index,
    "index_put": _index_put,
    "masked_select": _masked_select,
    "nms": lambda selector, *args: selector.places(_of_boxes, *args),
    "repeat_interleave": _repeat_interleave,
}
