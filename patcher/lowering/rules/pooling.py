"""Pooling with options that ncnn lacks. Averages become matrices, and maxima gathers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.operators import per_axis
from patcher.graph.sizes import is_fixed, same_sizes
from patcher.lowering.native import NATIVE
from patcher.lowering.operands import result_shape, result_types, with_defaults, with_rank
from patcher.lowering.rules import ALIAS
from patcher.lowering.rules.gather import take_along
from patcher.lowering.rules.resampling import along_each_axis, weighted_taps
from patcher.plugins import rule

aten = torch.ops.aten

NO_INDICES = "ncnn's pooling has no dilation and gives no indices"


def _options(count: int, kernel: Any, stride: Any, *others: Any) -> list[list[int]]:
    return [per_axis(values, count) for values in (kernel, stride or kernel, *others)]


def _natively(op: Any, x: Tensor, count: int, *options: Any) -> Tensor | None:
    batched = with_rank(x, count + 2)
    is_native = NATIVE[op].accepts(batched, *options)
    return op(batched, *options).reshape(result_shape()) if is_native else None


def _avg_pool(
    count: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, *rest: Any
) -> Tensor:
    ceil_mode, count_padding, divisor = with_defaults(rest, False, True, None)
    kernel, stride, padding = _options(count, kernel, stride, padding)
    op = getattr(aten, f"avg_pool{count}d").default
    if divisor is None:
        y = _natively(op, x, count, kernel, stride, padding, ceil_mode, count_padding)
        if y is not None:
            return y

    def line(rows: Tensor, i: int) -> Tensor:
        options = (1, kernel[i]), (1, stride[i]), (0, padding[i]), ceil_mode, count_padding
        return F.avg_pool2d(rows[:, None, None], *options, divisor and 1).flatten(1)

    def dynamic(x: Tensor, dim: int, i: int) -> Tensor:
        size, starts = x.shape[dim], torch.arange(result_shape()[dim - x.ndim]) * stride[i]
        places = starts[:, None] - padding[i] + torch.arange(kernel[i])
        weights = ((places >= 0) & (places < size)).float()
        counted = (places < size + padding[i]).float() if count_padding else weights
        shares = weights if divisor else weights / counted.sum(1, keepdim=True)
        return weighted_taps(x, dim, places, shares)

    return along_each_axis(x, count, line, dynamic) / (divisor or 1)


def _max_pool(
    count: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    options = _options(count, kernel, stride, padding, dilation)
    values = _natively(getattr(aten, f"max_pool{count}d").default, x, count, *options, ceil_mode)
    if values is not None and len(result_types()) == 1:  # the places would limit dynamic sizes
        return [values]
    windows = []
    for size, outputs, k, s, p, d in zip(
        x.shape[-count:], result_shape()[-count:], *options, strict=True
    ):
        starts = torch.arange(outputs)[:, None] * s - p
        # A tap outside the input reads the nearest tap inside, which changes no maximum.
        first, last = (-starts + d - 1).clamp(min=0) // d, (size - 1 - starts) // d
        windows.append(starts + torch.arange(k).clamp(first, last) * d)
    gathered, places = _maxima(x, windows)
    return [gathered if values is None else values, places]


def _adaptive_max_pool(count: int, x: Tensor, sizes: Any) -> list[Tensor]:
    if all(size == 1 for size in result_shape()[-count:]):
        return [part.reshape(result_shape()) for part in x.flatten(-count).max(-1)]
    windows = []
    for size, outputs in zip(x.shape[-count:], result_shape()[-count:], strict=True):
        starts, ends = _adaptive_windows(size, outputs)
        widest = int((ends - starts).max()) if is_fixed(size, outputs) else size // outputs + 2
        windows.append((starts + torch.arange(widest)).minimum(ends - 1))
    return _maxima(x, windows)


def _adaptive_windows(size: int, outputs: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(outputs)[:, None]
    return steps * size // outputs, ((steps + 1) * size + (outputs - 1)) // outputs


def _maxima(x: Tensor, windows: list[Tensor]) -> list[Tensor]:
    """Each of `windows` holds, for one axis, the places [output, tap] that are read."""
    count = len(windows)
    values, places = x, torch.zeros(1, 1, dtype=torch.int64)
    for dim, window in enumerate(windows, x.ndim - count):
        values = take_along(values, dim, window).amax(dim + 1)
        places = places[:, None, :, None] * x.shape[dim] + window[None, :, None, :]
        places = places.flatten(2).flatten(0, 1)
    tap = take_along(x.flatten(-count), -1, places).argmax(-1)
    chosen = take_along(places.flatten(), 0, tap + torch.arange(places.shape[0]) * places.shape[1])
    return [values, chosen.reshape(values.shape)]


def _adaptive_avg_pool(count: int, x: Tensor, sizes: Any) -> Tensor:
    op, sizes = getattr(aten, f"adaptive_avg_pool{count}d"), result_shape()[-count:]
    if is_fixed(*sizes):
        return op(with_rank(x, count + 2), sizes).reshape(result_shape())
    for dim, outputs in enumerate(sizes, x.ndim - count):
        if not same_sizes([outputs], [size := x.shape[dim]]):
            starts, ends = _adaptive_windows(size, outputs)
            is_inside = (torch.arange(size) >= starts) & (torch.arange(size) < ends)
            x = (x.movedim(dim, -1) @ (is_inside / (ends - starts)).T).movedim(-1, dim)
    return x


@rule(aten.max_unpool2d, aten.max_unpool3d, why="ncnn has no unpooling", limits="as for scatter")
def max_unpool(x: Tensor, places: Tensor, sizes: list[int], *options: Any) -> Tensor:
    x, places = x.flatten(-len(sizes)), places.flatten(-len(sizes))
    return (
        x.new_zeros(*x.shape[:-1], math.prod(sizes)).scatter(-1, places, x).reshape(result_shape())
    )


def _register(count: int) -> None:
    def define(name: str, function: Any, why: str, *others: str) -> None:
        def replacement(*args: Any) -> Any:
            return function(count, *args)

        replacement.__name__ = name.replace("#", f"{count}d")
        names = [f"aten.{n.replace('#', f'{count}d')}" for n in (name, *others)]
        rule(*names, why=why)(replacement)

    define("avg_pool#", _avg_pool, "ncnn's average pooling counts a partial window another way")
    define("max_pool#", lambda *args: _max_pool(*args)[0], NO_INDICES)
    define("max_pool#_with_indices", _max_pool, NO_INDICES)
    define("adaptive_max_pool#", _adaptive_max_pool, NO_INDICES)
    define("adaptive_avg_pool#", _adaptive_avg_pool, ALIAS, "_adaptive_avg_pool#")


for _count in (1, 2, 3):
    _register(_count)
