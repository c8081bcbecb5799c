"""Writing by index. A write is turned round into a read: where does each element come from?"""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_empty
from patcher.lowering.operands import (
    axis,
    is_constant,
    require_at_most,
    result_types,
    with_defaults,
    with_rank,
)
from patcher.lowering.rules import alias
from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.gather import (
    flat_index,
    from_start,
    gather_last,
    result_place,
    take_along,
)
from patcher.lowering.rules.shapes import places_in, slice_bounds
from patcher.lowering.simplify import unexpanded
from patcher.plugins import rule

aten = torch.ops.aten

NO_SCATTER = "ncnn has no scatter"
MOST_PAIRS = 1 << 26
_LIMIT = (
    f"at most {MOST_PAIRS:,} pairs of an index and a place, unless constant indices only assign"
)
_NEUTRAL = {"prod": 1.0, "amax": -math.inf, "amin": math.inf}
_MERGE = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def _hits(index: Tensor, size: int) -> Tensor:
    """1.0 at [..., k, n] where index k names place n."""
    require_at_most(index.numel() * size, MOST_PAIRS, "pairs of an index and a place")
    return (index.long()[..., None] == torch.arange(size)).float()


def _assign_last(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """The last of several writes to one place wins, as on the CPU."""
    size, count = x.shape[-1], index.shape[-1]
    own, new = torch.arange(size), torch.arange(count) + size
    if is_constant(index, own):
        origin = own.repeat(*index.shape[:-1], 1).scatter(-1, index.long(), new.expand_as(index))
    else:
        origin = torch.maximum((_hits(index, size) * new[:, None]).amax(-2), own)
    return gather_last(torch.cat([x, values], -1), origin)


def scatter_last(
    x: Tensor, index: Tensor, values: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    """Along the last axis. The other axes of `index` may broadcast."""
    x, index = x.float(), with_rank(index, x.ndim)
    values = values.float().expand(*x.shape[:-1], index.shape[-1])
    index = unexpanded(index)
    index = index.expand(*index.shape[:-1], values.shape[-1])
    if reduce is None:
        return _assign_last(x, index, values)
    hits = _hits(index, x.shape[-1])
    count = hits.sum(-2)
    if reduce in _NEUTRAL:
        require_at_most(values.numel() * x.shape[-1], MOST_PAIRS, "pairs of a value and a place")
        spread = torch.where(hits.bool(), values[..., None], _NEUTRAL[reduce])
        reduced = getattr(torch, reduce)(spread, -2)
        merged = _MERGE[reduce](x, reduced) if include_self else reduced
    else:
        is_shared = hits.numel() == math.prod(hits.shape[-2:])
        reduced = (
            values @ hits.flatten(0, -2) if is_shared else (values[..., None, :] @ hits)[..., 0, :]
        )
        merged = x + reduced if include_self else reduced
        if reduce == "mean":
            merged = merged / (count + include_self).clamp(min=1)
    return merged if include_self else torch.where(count > 0, merged, x)


def _scatter_along(x: Tensor, dim: int, index: Tensor, values: Any, *how: Any) -> Tensor:
    """`index` and `values` may be smaller than `x` along every axis."""
    shape, (x, index) = x.shape, (torch.atleast_1d(t) for t in (x, index))
    dim, values = axis(x, dim), as_tensor(values)
    if values.ndim:
        values = values[tuple(slice(0, size) for size in index.shape)]
    for other in set(range(x.ndim)) - {dim}:
        if index.shape[other] != x.shape[other]:
            part, rest = x.tensor_split([index.shape[other]], other)
            return torch.cat([_scatter_along(part, dim, index, values, *how), rest], other)
    small, values = unexpanded(index).movedim(dim, -1), values.expand(index.shape).movedim(dim, -1)
    small = small.expand(*small.shape[:-1], index.shape[dim])
    return scatter_last(x.movedim(dim, -1), small, values, *how).movedim(-1, dim).reshape(shape)


@rule(aten.scatter, why=NO_SCATTER, limits=_LIMIT)
def scatter(x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None) -> Tensor:
    how = {None: None, "add": "sum", "multiply": "prod"}[reduce]
    return _scatter_along(x, dim, index, as_tensor(values).to(x.dtype), how)


@rule(aten.scatter_add, aten.scatter_reduce, why=NO_SCATTER, limits=f"{_LIMIT}; finite sums")
def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    return _scatter_along(x, dim, index, values, reduce, include_self)


@rule(aten.index_copy, aten.index_fill, aten.index_reduce, why=NO_SCATTER, limits=_LIMIT)
def index_write(
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    rows = torch.atleast_1d(x).movedim(dim, -1)
    values = with_rank(as_tensor(values).to(x.dtype), rows.ndim).movedim(dim, -1)
    index = from_start(index.flatten(), rows.shape[-1])
    return scatter_last(rows, index, values, reduce, include_self).movedim(-1, dim).reshape(x.shape)


@rule(aten.index_add, why=NO_SCATTER, limits=f"{_LIMIT}; finite sums")
def index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1) -> Tensor:
    return index_write(x, dim, index, values * alpha, "sum")


@rule(aten.put, why=NO_SCATTER, limits=_LIMIT)
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    flat = index_write(x.flatten(), 0, index, values.flatten(), "sum" if accumulate else None)
    return flat.reshape(x.shape)


@rule(aten.index_put, aten._unsafe_index_put, why=NO_SCATTER, limits=_LIMIT)
def index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    given = [(dim, item) for dim, item in enumerate(indices) if item is not None]
    masks = [item for _, item in given if item.dtype in (torch.bool, torch.uint8)]
    if masks and len(given) == 1:
        dim, mask = given[0]
        after = x.ndim - dim - mask.ndim
        if values.numel() == math.prod(values.shape[max(values.ndim - after, 0) :]):
            values = values.reshape(values.shape[max(values.ndim - after, 0) :])
            mask = mask.bool().reshape(*mask.shape, *[1] * after)
            return torch.where(mask, x + values if accumulate else values, x)
    if not is_constant(masks):
        raise Unsupported("the number of places that the mask selects depends on the values")
    dims, flat = flat_index(x, indices)
    last = list(range(-len(dims), 0))
    moved, place = x.movedim(dims, last), result_place(dims)
    others = moved.shape[: -len(dims)]
    shape = [*others[:place], *flat.shape, *others[place:]]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.reshape(*others[:place], flat.numel(), *others[place:]).movedim(place, -1)
    rows = scatter_last(
        moved.flatten(-len(dims)), flat.flatten(), values, "sum" if accumulate else None
    )
    return rows.reshape(moved.shape).movedim(last, dims)


@rule(aten.masked_scatter, why=NO_SCATTER)
def masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, take_along(values.flatten(), 0, places).reshape(x.shape), x)


@alias(aten.slice_scatter)
def slice_scatter(
    x: Tensor, values: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if is_empty(values.shape):
        return x
    size, count = x.shape[dim], values.shape[dim]
    start, _ = slice_bounds(size, start, None)
    if step != 1:
        return x.index_copy(dim, torch.arange(count) * step + start, values)
    after = size - start - count
    parts = [x.narrow(dim, 0, start), values.to(x.dtype), x.narrow(dim, start + count, after)]
    return torch.cat(parts, dim)


@alias(aten.select_scatter)
def select_scatter(x: Tensor, values: Tensor, dim: int, index: int) -> Tensor:
    return slice_scatter(x, values.unsqueeze(dim), dim, index)


@rule(aten.diagonal_scatter, why=NO_SCATTER)
def diagonal_scatter(x: Tensor, values: Tensor, *which: int) -> Tensor:
    return put(x, places_in(x, lambda view: view.diagonal(*which)), values)


@rule(aten.as_strided_scatter, why=NO_SCATTER, limits="a contiguous operand of fixed size")
def as_strided_scatter(x: Tensor, values: Tensor, *layout: Any) -> Tensor:
    return put(x, places_in(x, lambda view: view.as_strided(*layout)), values)


@rule(aten.embedding_bag, why="ncnn has no bags", limits=_LIMIT)
def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    _, mode, _, weights, _, ignored = with_defaults(options, False, 0, False, None, False, None)
    bags, *for_gradients = result_types()
    rows = torch.embedding(table, ids) * (1 if weights is None else weights[:, None])
    owner = (torch.arange(ids.shape[0])[:, None] >= offsets).sum(-1) - 1
    if ignored is not None:
        owner = owner.masked_fill(ids == ignored % table.shape[0], bags.shape[0])
    # One more bag takes what is ignored, or comes after the last offset.
    empty = rows.new_zeros(bags.shape[0] + 1, bags.shape[1])
    pooled = index_write(empty, 0, owner, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [pooled[:-1], *(torch.zeros(wanted.shape) for wanted in for_gradients)]
