"""The pass that brings ranks within ncnn's four axes, by merging neighbouring ones.

A leading axis of size 1 is free, because it becomes the batch axis, unless the call works
along it. Reshapes may have any rank: those that meet are merged into one.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed, is_one
from patcher.lowering.native import Kind
from patcher.lowering.operands import along, made_by, result_shape, with_rank, with_size
from patcher.lowering.operators import Handlers
from patcher.lowering.rules.creation import ones
from patcher.lowering.special_values import at_runtime

aten = torch.ops.aten

MOST_AXES = 4


def fits(shape: Sequence[int], uses_first_axis: bool = False) -> bool:
    is_free = len(shape) == MOST_AXES + 1 and is_one(shape[0]) and not uses_first_axis
    return len(shape) <= MOST_AXES or is_free


def _around(x: Tensor, dim: int) -> Tensor:
    """`x` as (before, dim, after)."""
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


def _runs(shape: Sequence[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """The axes that are not of size 1, grouped where neighbours have the same key."""
    dims = [dim for dim, size in enumerate(shape) if not is_one(size)]
    return [list(run) for _, run in groupby(dims, keys.__getitem__)]


def _merged(x: Tensor, runs: list[list[int]]) -> Tensor:
    return x.reshape([math.prod(x.shape[dim] for dim in run) for run in runs])


def _pointwise(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    source = made_by(x, aten.reshape.default)
    if fits(x.shape) or not source:  # anything else of rank 5 has a real batch axis
        return NotImplemented
    return op(source[0], *args, **options).reshape(x.shape)


def _binary(op: Any, a: Tensor, b: Any) -> Any:
    shape = result_shape()
    if not isinstance(b, Tensor):
        return _pointwise(op, a, b)
    if fits(shape):
        return NotImplemented
    a, b = with_rank(a, len(shape)), with_rank(b, len(shape))
    runs = _runs(shape, [(is_one(m), is_one(n)) for m, n in zip(a.shape, b.shape, strict=True)])
    if len(runs) <= MOST_AXES:
        return op(_merged(a, runs), _merged(b, runs)).reshape(shape)
    # The operands take turns to broadcast too often: write out the shortest broadcast.
    gaps = [(run, x) for run in runs for x in (a, b) if is_one(x.shape[run[0]])]
    run, short = min(gaps, key=lambda gap: size_cost([shape[dim] for dim in gap[0]]))
    wider = [shape[dim] if dim in run else size for dim, size in enumerate(short.shape)]
    widened = at_runtime(short, b if short is a else a).expand(wider)  # a constant would shrink
    return op(*(widened if x is short else x for x in (a, b)))


def size_cost(sizes: Sequence[int]) -> float:
    """The number of elements. A dynamic one costs more than any that is fixed."""
    return math.prod(sizes) if is_fixed(*sizes) else math.inf


def _permute(op: Any, x: Tensor, dims: list[int]) -> Any:
    if fits(x.shape, dims[0] != 0):
        return NotImplemented
    order = [dim for dim in dims if not is_one(x.shape[dim])]
    shifts = {dim: place - order.index(dim) for place, dim in enumerate(sorted(order))}
    runs = _runs(x.shape, [shifts.get(dim) for dim in range(x.ndim)])
    x = _merged(x, runs)
    wanted = sorted(range(len(runs)), key=lambda run: order.index(runs[run][0]))
    if fits(x.shape):
        return x.permute(wanted).reshape(result_shape())
    current = list(range(x.ndim))
    for place, dim in enumerate(wanted):  # bring one axis forward at a time
        at, sizes = current.index(dim), list(x.shape)
        groups = sizes[:place], sizes[place:at], [sizes[at]], sizes[at + 1 :]
        x = x.reshape([math.prod(group) for group in groups]).permute(0, 2, 1, 3)
        x = x.reshape(groups[0] + groups[2] + groups[1] + groups[3])
        current.insert(place, current.pop(at))
    return x.reshape(result_shape())


def _expand(op: Any, x: Tensor, shape: list[int], **options: Any) -> Tensor:
    grown = [new if is_one(old) else 1 for old, new in zip(x.shape, shape, strict=True)]
    x = x.repeat([size if is_fixed(size) else 1 for size in grown])
    for dim, size in enumerate(grown):
        if not is_fixed(size):
            x = x * along(ones(size), dim, x.ndim)
    return x


def _repeat(op: Any, x: Tensor, times: list[int]) -> Any:
    if fits(x.shape, times[0] != 1):
        return NotImplemented
    for dim, count in enumerate(times):
        x = (
            _around(x, dim)
            .repeat(1, count, 1)
            .reshape(with_size(x.shape, dim, x.shape[dim] * count))
        )
    return x


def _concat(op: Any, tensors: list[Tensor], dim: int = 0) -> Any:
    if fits(result_shape(), dim == 0):
        return NotImplemented
    return op([_around(x, dim) for x in tensors], 1).reshape(result_shape())


def _along_axes(op: Any, x: Tensor, dims: Any, *args: Any) -> Any:
    listed = [dims] if isinstance(dims, int) else dims
    if fits(x.shape, 0 in listed):
        return NotImplemented
    for dim in listed:
        part = op(_around(x, dim), 1 if isinstance(dims, int) else [1], *args)
        x = part.reshape(with_size(x.shape, dim, part.shape[1]))
    return x


def _pad(op: Any, x: Tensor, pad: list[int], *options: Any) -> Any:
    if fits(x.shape):
        return NotImplemented
    return op(x.flatten(0, -len(pad) // 2 - 1), pad, *options).reshape(result_shape())


def _matmul(op: Any, a: Tensor, b: Tensor) -> Any:
    shape = result_shape()
    if fits(shape):
        return NotImplemented
    runs = _runs(
        shape[:-2], [(is_one(m), is_one(n)) for m, n in zip(a.shape, b.shape, strict=True)]
    )
    if len(runs) > MOST_AXES - 2:
        return op(*(x.expand(*shape[:-2], *x.shape[-2:]) for x in (a, b)))
    runs += [[a.ndim - 2], [a.ndim - 1]]
    return op(_merged(a, runs), _merged(b, runs)).reshape(shape)


def _rows(op: Any, x: Tensor, *args: Any) -> Any:
    most = 3 if op is aten.linear.default else 4  # pnnx adds its own reshapes beyond these
    if 2 <= x.ndim <= most and is_one(x.shape[0]):
        return NotImplemented
    return op(x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1]), *args).reshape(result_shape())


def _embedding(op: Any, table: Tensor, ids: Tensor) -> Any:
    if ids.ndim == 2 and is_one(ids.shape[0]):
        return NotImplemented
    return op(table, ids.reshape(1, ids.numel())).reshape(result_shape())


LIMIT_RANKS: Handlers = {
    Kind.POINTWISE: _pointwise,
    Kind.BINARY: _binary,
    Kind.PERMUTE: _permute,
    Kind.EXPAND: _expand,
    Kind.REPEAT: _repeat,
    Kind.CONCAT: _concat,
    Kind.ALONG_AXES: _along_axes,
    Kind.PAD: _pad,
    Kind.MATMUL: _matmul,
    Kind.ROWS: _rows,
    Kind.EMBEDDING: _embedding,
}
