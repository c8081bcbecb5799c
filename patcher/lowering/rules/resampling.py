"""Interpolation, sampling at coordinates, and moving pixels between space and channels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed, is_one, same_sizes
from patcher.lowering.native import NATIVE
from patcher.lowering.operands import result_shape, with_size
from patcher.lowering.rules import alias
from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.exact import exact_quotient
from patcher.lowering.rules.gather import take_along
from patcher.lowering.special_values import at_runtime
from patcher.plugins import rule

aten = torch.ops.aten

# By operator: the mode of `F.interpolate`, and the native operator for it on two axes.
_MODES = {
    **{f"upsample_nearest{n}d": ("nearest", aten.upsample_nearest2d.vec) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": ("nearest-exact", None) for n in (1, 2, 3)},
    "upsample_linear1d": ("bilinear", aten.upsample_bilinear2d.vec),
    "upsample_bilinear2d": ("bilinear", aten.upsample_bilinear2d.vec),
    "upsample_trilinear3d": ("bilinear", aten.upsample_bilinear2d.vec),
    "upsample_bicubic2d": ("bicubic", aten.upsample_bicubic2d.vec),
    "_upsample_bilinear2d_aa": ("bilinear", None),
    "_upsample_bicubic2d_aa": ("bicubic", None),
}


def along_each_axis(
    x: Tensor,
    count: int,
    line: Callable[[Tensor, int], Tensor],
    dynamic: Callable[[Tensor, int, int], Tensor],
) -> Tensor:
    """Applies a linear map to each of the last `count` axes.

    `line(rows, i)` is PyTorch's own operator for axis i. What it makes of the identity is its
    matrix, so every border rule and rounding carries over. `dynamic(x, dim, i)` is for an axis
    whose size varies.
    """
    for i, dim in enumerate(range(x.ndim - count, x.ndim)):
        if not is_fixed(x.shape[dim], result_shape()[i - count]):
            x = dynamic(x, dim, i)
            continue
        matrix = line(torch.eye(x.shape[dim]), i)
        if (
            bool(((matrix == 1).sum(0) == 1).all())
            and int(matrix.count_nonzero()) == matrix.shape[1]
        ):
            x = take_along(x, dim, matrix.argmax(0))
        else:
            x = (x.float().movedim(dim, -1) @ matrix).movedim(-1, dim)
    return x


def weighted_taps(x: Tensor, dim: int, places: Tensor, weights: Tensor) -> Tensor:
    """Each result is a sum over a row of `places`. One past an end reads that end."""
    taps = take_along(x.movedim(dim, -1), -1, places.clamp(min=0).clamp(max=x.shape[dim] - 1).T)
    return (taps * weights.T).sum(-2).movedim(-1, dim)


def _filter(mode: str, distance: Tensor, sharpness: float) -> Tensor:
    """A triangle, or Keys' cubic."""
    d = distance.abs()
    if mode == "bilinear":
        return (1 - d).relu()
    near, far = d.clamp(max=1), d.clamp(1, 2)  # each piece is 0 at the ends where it stops
    inner = ((sharpness + 2) * near - (sharpness + 3)) * near.square() + 1
    return inner + (((far - 5) * far + 8) * far - 4) * sharpness


def _resized(name: str, x: Tensor, dim: int, after: int, factor: Any, aligned: bool) -> Tensor:
    """Along one axis, by PyTorch's formulas."""
    mode, before, steps = _MODES[name][0], x.shape[dim], torch.arange(after).float()
    if is_one(before) or same_sizes([before], [after]):
        return x.expand(with_size(x.shape, dim, after))
    if aligned:
        ratio = (as_tensor(before) - 1) / (as_tensor(after) - 1).clamp(min=1)
    elif factor:
        ratio = torch.tensor(1 / factor)
    else:
        ratio = exact_quotient(as_tensor(before).float(), as_tensor(after).float())
    if "nearest" in mode:
        places = ((steps if mode == "nearest" else steps + 0.5) * ratio).floor()
        return take_along(x, dim, places.clamp(max=before - 1))
    is_smoothed = name.endswith("_aa")
    centres = steps * ratio if aligned and not is_smoothed else (steps + 0.5) * ratio - 0.5
    if is_smoothed:
        distances = (torch.arange(before)[:, None] - centres) / ratio.clamp(min=1)
        weights = _filter(mode, distances, -0.5)
        return (x.movedim(dim, -1) @ (weights / weights.sum(0))).movedim(-1, dim)
    offsets = torch.arange(2) if mode == "bilinear" else torch.arange(-1, 3)
    places = centres.floor()[:, None] + offsets
    return weighted_taps(x, dim, places, _filter(mode, places - centres[:, None], -0.75))


def _interpolate(name: str, x: Tensor, size: Any, *options: Any) -> Tensor:
    mode, native = _MODES[name]
    count, shape = x.ndim - 2, result_shape()
    aligned, rest = ((), options) if "nearest" in mode else (options[:1], options[1:])
    given = rest[0] if rest and isinstance(rest[0], list) else rest
    scales = [*given, *[None] * (count - len(given))]
    sizes = list(zip(x.shape[2:], shape[2:], scales, strict=True))
    # A factor matters only where it is not the ratio of the sizes.
    if (
        native
        and count <= 2
        and (
            any(aligned)
            or all(s is None or s % 1 == 0 or (is_fixed(a) and a * s == b) for a, b, s in sizes)
        )
    ):
        plane = x if count == 2 else x[:, :, None].expand(-1, -1, 1 + (mode != "nearest"), -1)
        arguments = [plane.shape[2], shape[2]] if count == 1 else shape[2:], *aligned, None
        if NATIVE[native].accepts(plane, *arguments):
            y = native(plane, *arguments)
            return y if count == 2 else y[:, :, 0]

    def line(rows: Tensor, i: int) -> Tensor:
        _, after, scale = sizes[i]
        op = getattr(aten, name if count == 2 else _ON_A_PLANE[mode]).default
        return op(rows[:, None, None], [1, after], *aligned, None, scale).flatten(1)

    def dynamic(x: Tensor, dim: int, i: int) -> Tensor:
        return _resized(name, x, dim, *sizes[i][1:], any(aligned))

    return along_each_axis(x, count, line, dynamic)


_ON_A_PLANE = {
    "nearest": "upsample_nearest2d",
    "nearest-exact": "_upsample_nearest_exact2d",
    "bilinear": "upsample_bilinear2d",
}


def _register(name: str) -> None:
    def replacement(*args: Any) -> Tensor:
        return _interpolate(name, *args)

    replacement.__name__ = name.lstrip("_")
    why = "ncnn's Interp lacks this mode, rank or factor"
    rule(f"aten.{name}", why=why)(replacement)


for _name in _MODES:
    _register(_name)


@alias(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    if x.shape[0] != 1:  # an ncnn constant has no batch axis
        x, grid = at_runtime(x, grid), at_runtime(grid, x)
    elif x.ndim == 5:  # a constant grid would get the form that is unsafe off x86
        grid = at_runtime(grid, x)
    return aten.grid_sampler(x, grid, *options)


@alias(aten.pixel_shuffle)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    return F.pixel_shuffle(x.reshape(-1, *x.shape[-3:]), factor).reshape(result_shape())


@alias(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    return F.pixel_unshuffle(x.reshape(-1, *x.shape[-3:]), factor).reshape(result_shape())


@alias(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).reshape(x.shape)
