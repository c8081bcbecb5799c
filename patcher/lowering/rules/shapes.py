"""Views, slices, joins and other ways to move elements without changing them."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import example_of, is_empty, is_fixed, is_one
from patcher.graph.views import KEEP_ORDER
from patcher.lowering.operands import (
    axis,
    require_fixed,
    result_shape,
    with_rank,
    with_size,
)
from patcher.lowering.rules import alias
from patcher.lowering.rules.gather import take_along
from patcher.plugins import rule

aten = torch.ops.aten

SAME_ELEMENTS = (
    *sorted(KEEP_ORDER, key=str), aten.clone, aten.lift_fresh_copy, aten.alias_copy,
    aten.detach_copy, aten.view_copy, aten.squeeze_copy, aten.unsqueeze_copy, aten._reshape_alias,
    aten.positive, aten.resolve_conj, aten.resolve_neg,
)  # fmt: skip


@alias(*SAME_ELEMENTS)
def reshape(x: Tensor, *args: Any, **options: Any) -> Tensor:
    if any(isinstance(arg, torch.dtype) and arg != x.dtype for arg in args):
        raise Unsupported("it reads the bits of one dtype as another")
    return x.reshape(result_shape())


@alias(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Unsupported("it is in training mode: pass training=self.training, or trace in eval")
    return x


@alias(aten.permute, aten.permute_copy)
def permute(x: Tensor, dims: list[int]) -> Tensor:
    return x.permute([axis(x, dim) for dim in dims])


@alias(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@alias(aten.expand, aten.expand_as, aten.expand_copy, aten.broadcast_to)
def expand(x: Tensor, *args: Any, **options: Any) -> Tensor:
    shape = result_shape()
    return with_rank(x, len(shape)).expand(shape)


@alias(aten.repeat)
def repeat(x: Tensor, times: list[int]) -> Tensor:
    x = with_rank(x, len(times)).repeat([count if is_fixed(count) else 1 for count in times])
    for dim, count in enumerate(times):
        if not is_fixed(count):
            x = x.unsqueeze(dim)
            x = x.expand(with_size(x.shape, dim, count)).flatten(dim, dim + 1)
    return x


@alias(aten.flip)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.flip([axis(x, dim) for dim in dims]) if dims and x.ndim else x


def slice_bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    def clamped(index: int) -> int:
        if is_fixed(index) and index >= 1 << 31:  # the open end of `x[1:]`
            return size
        index = index + size if index < 0 else index
        return 0 if index < 0 else size if index > size else index

    return 0 if start is None else clamped(start), size if end is None else clamped(end)


@alias(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_along(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    dim = axis(x, dim)
    size, count = x.shape[dim], result_shape()[dim]
    start, _ = slice_bounds(size, start, None)
    if step == 1 or is_one(count):
        return aten.slice(x, dim, start, start + count)
    # ncnn has no strided slice. Cut whole steps, and take the same element of each.
    if not is_fixed(size, start, count) and not _is_multiple(size, step):
        return take_along(x, dim, torch.arange(count) * step + start)
    offset = start % step if _is_multiple(size, step) else min(start, step - 1)
    if (missing := start - offset + count * step - size) > 0:
        x = torch.cat([x, x.new_zeros(with_size(x.shape, dim, missing))], dim)
    steps = x.narrow(dim, start - offset, count * step).unflatten(dim, (count, step))
    return steps.select(dim + 1, offset)


def _is_multiple(size: int, step: int) -> bool:
    return is_fixed(size % step) and size % step == 0


@alias(aten.narrow.default, aten.narrow_copy.default)
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = start + x.shape[dim] if start < 0 else start
    return aten.slice(x, axis(x, dim), start, start + length)


@alias(aten.select.int, aten.select_copy.int)
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).reshape(result_shape())


@alias(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def split_with_sizes(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@alias(aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    whole = int((x.shape[dim] - 1) // size)
    return split_with_sizes(x, [size] * whole + [x.shape[dim] - whole * size], dim)


@alias(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@alias(aten.cat)
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    filled = [x for x in tensors if not is_empty(x.shape)]
    return torch.cat(filled, axis(filled[0], dim))


@alias(aten.stack)
def stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule(aten.roll, why="pnnx gets roll wrong without an axis, and along the first one")
def roll(x: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if not is_fixed(size, shift) and abs(example_of(shift)) >= example_of(size):
            x = take_along(x, dim, (torch.arange(size) - shift) % size)
            continue
        moved = shift % size if abs(shift) >= size else shift + size if shift < 0 else shift
        x = torch.cat([x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)], dim)
    return x


@rule(aten.repeat_interleave.self_int, why="pnnx does not convert repeat_interleave")
def repeat_interleave(x: Tensor, count: int, dim: int | None = None, **options: Any) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, axis(x, dim))
    x = x.unsqueeze(dim + 1)
    return x.expand(with_size(x.shape, dim + 1, count)).reshape(result_shape())


@rule(aten.unfold, aten.unfold_copy, why="ncnn has no sliding view")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    x, dim = torch.atleast_1d(x), axis(x, dim)
    count = (x.shape[dim] - size) // step + 1
    if size == step:
        windows = x.narrow(dim, 0, count * size).unflatten(dim, (count, size))
    else:
        windows = take_along(x, dim, torch.arange(count)[:, None] * step + torch.arange(size))
    return windows.movedim(dim + 1, -1).reshape(result_shape())


@rule(aten.diagonal, aten.diagonal_copy, why="ncnn has no diagonal view")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    width = x.shape[-1]
    start = offset if offset >= 0 else -offset * width
    return take_along(x.flatten(-2), -1, torch.arange(result_shape()[-1]) * (width + 1) + start)


@rule(aten.as_strided, aten.as_strided_copy, why="ncnn has no strides")
def as_strided(x: Tensor, shape: list[int], strides: list[int], offset: Any = None) -> Tensor:
    """Whole rows are looked up where the steps allow it."""
    start, width = offset or 0, shape[-1] if shape else 1
    has_rows = bool(shape) and is_one(strides[-1]) and is_fixed(width) and width > 0
    if has_rows and all(is_empty([n % width]) for n in (x.numel(), start, *strides[:-1])):
        shape, strides = shape[:-1], strides[:-1]
    else:
        width = 1
    places = torch.full((), start // width)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + torch.arange(size) * (stride // width)
    return take_along(x.reshape(-1, width), 0, places).reshape(result_shape())


def places_in(x: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """For each element of `view(x)`, its place in the flattened `x`."""
    require_fixed(*x.shape)
    return view(torch.arange(x.numel()).view(x.shape))
