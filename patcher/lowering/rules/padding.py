"""Padding in any mode, along any axis, by any amount."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import as_function, expression_of, is_fixed
from patcher.lowering.operands import result_shape, with_size
from patcher.lowering.rules import alias
from patcher.lowering.rules.gather import take_along
from patcher.plugins import rule

aten = torch.ops.aten

_LONGEST_PERIOD = 1024


@alias(aten.constant_pad_nd)
def constant_pad(x: Tensor, pad: list[int], value: Any = 0) -> Tensor:
    return F.pad(x, pad, "constant", value)


@alias(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Tensor, pad: list[int]) -> Tensor:
    return F.pad(x, pad, "reflect")


@alias(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Tensor, pad: list[int]) -> Tensor:
    return F.pad(x, pad, "replicate")


@rule(aten.pad, why="ncnn's padding is wrong or absent for this mode or these amounts")
def pad(x: Tensor, amounts: list[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant" and value is not None:
        return F.pad(x, amounts, mode)
    if mode == "constant" and not is_fixed(*amounts) and (most := _bounds(amounts)):
        most[1::2] = [n + 1 for n in most[1::2]]  # a crop that takes everything is not recorded
        return _cropped_to(F.pad(x, most, mode, value), amounts, most)
    for dim, before, after in zip(
        range(-1, -x.ndim - 1, -1), amounts[::2], amounts[1::2], strict=False
    ):
        if mode == "constant":
            x = _filled(x, dim, before, after, value or 0)
        else:
            x = _copied(x, dim, before, after, mode)
    return x


def _bounds(amounts: list[int]) -> list[int] | None:
    """The most that each can be, if none grows with the size, as "same" padding does not."""
    bounds = []
    for formula in map(expression_of, amounts):
        if len(symbols := list(formula.free_symbols)) > 1:
            return None
        at = as_function(formula, symbols)
        near, far = (
            max(at(*[size] * len(symbols)) for size in range(start, start + _LONGEST_PERIOD))
            for start in (2, 8 * _LONGEST_PERIOD)
        )
        if far > near:
            return None
        bounds.append(max(int(near), 0))
    # The comparison keeps any size for which the sample misled out of the valid range.
    return bounds if all(n <= most for n, most in zip(amounts, bounds, strict=True)) else None


def _cropped_to(padded: Tensor, amounts: list[int], added: list[int]) -> Tensor:
    for place in range(0, len(amounts), 2):
        dim = -1 - place // 2
        padded = padded.narrow(dim, added[place] - amounts[place], result_shape()[dim])
    return padded


def _filled(x: Tensor, dim: int, before: int, after: int, value: Any) -> Tensor:
    """A dynamic amount may be 0, and ncnn has no empty blob: so add one more, and crop it."""
    size = x.shape[dim] + before + after
    added = [max(n, 0) if is_fixed(n) else torch.sym_max(n, 0) + 1 for n in (before, after)]
    left, right = (x.new_full(with_size(x.shape, dim, n), value) for n in added)
    return torch.cat([left, x, right], dim).narrow(dim, added[0] - before, size)


def _copied(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    if mode == "circular" and is_fixed(before, after):
        x = _filled(x, dim, min(before, 0), min(after, 0), 0)
        before, after, size = max(before, 0), max(after, 0), x.shape[dim]
        return torch.cat([x.narrow(dim, size - before, before), x, x.narrow(dim, 0, after)], dim)
    last = x.shape[dim] - 1
    places = torch.arange(x.shape[dim] + before + after) - before
    if mode == "reflect":
        return take_along(x, dim, last - (last - places.abs()).abs())
    return take_along(x, dim, places.clamp(0, last) if mode == "replicate" else places % (last + 1))
