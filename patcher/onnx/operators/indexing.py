"""Reading and writing by index."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_one, same_sizes
from patcher.onnx.operators.registry import choose, reads
from patcher.onnx.values import Sizes, as_tensor, is_known

_REDUCTIONS = {
    "none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean",
}  # fmt: skip


def from_start(places: Tensor, size: Any) -> Tensor:
    if is_known(places) and not (places < 0).any():
        return places.long()
    return places.long() + (places < 0) * size


@reads("Gather")
def gather(x: Tensor, places: Any, *, axis: int) -> Tensor:
    if places.ndim == 0 and (isinstance(places, Sizes) or is_known(places)):
        return x.select(axis, places.item())
    places = as_tensor(places)
    is_table = x.ndim == 2 and axis == 0 and x.is_floating_point()
    if is_table and (places.ndim > 1 or is_known(x)) and not is_known(places):
        return F.embedding(places, x)
    return x[(slice(None),) * (axis % x.ndim) + (places.long(),)]


@reads("GatherElements")
def gather_elements(x: Tensor, places: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, from_start(places, x.shape[axis]))


@reads("GatherND")
def gather_nd(x: Tensor, places: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size).reshape(-1, *[1] * (places.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *places.long().unbind(-1))]


def _scatter(x: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if combine := choose("reduction", reduction, _REDUCTIONS):
        if combine == "mean" and not x.is_floating_point():
            counts = torch.ones_like(x).scatter_add(axis, places, torch.ones_like(updates))
            return x.scatter_add(axis, places, updates) // counts
        return x.scatter_reduce(axis, places, updates, combine)
    return x.scatter(axis, places, updates)


@reads("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, places: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, from_start(places, x.shape[axis]), updates, reduction)


@reads("ScatterND")
def scatter_nd(x: Tensor, places: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    columns = places.long().unbind(-1)
    if reduction in ("none", "add"):
        return x.index_put(columns, updates, accumulate=reduction == "add")
    flat = torch.tensor(0)
    for column, size in zip(columns, x.shape, strict=False):
        flat = flat * size + from_start(column, size)
    width = math.prod(x.shape[len(columns) :])
    rows = flat.reshape(-1, 1).expand(-1, width)
    written = _scatter(x.reshape(-1, width), 0, rows, updates.reshape(-1, width), reduction)
    return written.reshape(x.shape)


def _index_of(x: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    mask = torch.atleast_1d(mask).bool()
    return (mask,) if same_sizes(x.shape[: mask.ndim], mask.shape) else mask.nonzero().unbind(1)


def read_through_mask(x: Tensor, mask: Tensor) -> Tensor:
    return x[_index_of(x, mask)]


def assign_through_mask(x: Tensor, mask: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(_index_of(x, mask), updates)


def assign_to_grid(
    counting: list[bool], x: Tensor, places: Any, updates: Tensor, *vectors: Any
) -> Tensor:
    """ScatterND, whose places are `vectors` broadcast. Those that are `counting` are 0, 1, 2..."""
    depth = places.ndim - 1
    is_grid = len(vectors) == depth and all(
        is_one(size) or depth - vector.ndim + place == axis
        for axis, vector in enumerate(vectors)
        for place, size in enumerate(vector.shape)
    )
    partly = [
        axis
        for axis, vector in enumerate(vectors)
        if not same_sizes([math.prod(vector.shape)], places.shape[axis : axis + 1])
        or not (counting[axis] and same_sizes(places.shape[axis : axis + 1], [x.shape[axis]]))
    ]
    if not is_grid or len(partly) != 1:
        return scatter_nd(x, as_tensor(places), updates)
    axis, vector = partly[0], vectors[partly[0]]
    if is_one(places.shape[axis]) and (isinstance(vector, Sizes) or is_known(vector)):
        return x.select_scatter(updates.squeeze(axis), axis, vector.item())
    chosen = from_start(as_tensor(vector), x.shape[axis]).flatten().expand(places.shape[axis])
    return x.index_copy(axis, chosen, updates)


@reads("TensorScatter")
def write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    cache, update = cache.movedim(axis, -1), update.movedim(axis, -1)
    places = torch.arange(update.shape[-1])
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[-1]
    return cache.scatter(-1, places.expand(update.shape), update).movedim(-1, axis)


@reads("OneHot")
def one_hot(places: Tensor, depth: float, values: Tensor, *, axis: int) -> Tensor:
    count = torch.sym_int(depth)
    is_hot = from_start(places.long(), count)[..., None] == torch.arange(count)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@reads("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    x = x.movedim((time_axis, batch_axis), (0, 1))
    times = torch.arange(x.shape[0])[:, None]
    places = torch.where(times < lengths, lengths - 1 - times, times)
    places = places.reshape(*places.shape, *[1] * (x.ndim - 2)).expand(x.shape)
    return x.gather(0, places).movedim((0, 1), (time_axis, batch_axis))
