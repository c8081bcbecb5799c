"""Pooling."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed, settle
from patcher.onnx.operators.convolution import for_rank
from patcher.onnx.operators.registry import reads
from patcher.onnx.operators.shapes import pad_sides
from patcher.onnx.operators.windows import Window, window

_LOWEST = torch.finfo(torch.float32).min


def _is_pytorchs(w: Window) -> bool:
    return w.is_even and all(2 * n <= k for n, k in zip(w.before, w.kernel, strict=True))


def _overhang(x: Tensor, w: Window, ceil_mode: int) -> list[Any]:
    """How far the last window reaches beyond the padding. It must start before the padding."""
    if not ceil_mode:
        return [0] * len(w.kernel)
    reaches = []
    for n, span, s, before, after in zip(
        x.shape[2:], w.spans, w.strides, w.before, w.after, strict=True
    ):
        last = (n + before + after - span + s - 1) // s
        if not (is_fixed(after) and after + s <= span):
            last = torch.sym_min(last, (n + before - 1) // s)
        reaches.append(settle(last * s + span - n - before - after))
    return reaches


@reads("MaxPool", passes_on_to=window)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> Any:
    w, pool = window(x, kernel_shape, **geometry), for_rank("max_pool{}d", x)
    if _is_pytorchs(w) and outputs == 1:
        return pool(x.float(), w.kernel, w.strides, w.before, w.dilations, bool(ceil_mode)).to(
            x.dtype
        )
    after = [a + b for a, b in zip(w.after, _overhang(x, w, ceil_mode), strict=True)]
    padded = pad_sides(x.float(), w.before, after, _LOWEST)
    if outputs == 1:
        return pool(padded, w.kernel, w.strides, 0, w.dilations).to(x.dtype)
    y, found = pool(padded, w.kernel, w.strides, 0, w.dilations, return_indices=True)
    sizes = x.shape[2:]
    places = torch.arange(math.prod(sizes))
    if storage_order:
        places = places.reshape(sizes[::-1]).permute(*reversed(range(len(sizes))))
    places = pad_sides(places.reshape(sizes), w.before, after).flatten()
    planes = torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(sizes))
    return y.to(x.dtype), places[found] + planes * math.prod(sizes)


def _window_means(padded: Tensor, w: Window) -> Tensor:
    if set(w.dilations) == {1}:
        return for_rank("avg_pool{}d", padded)(padded, w.kernel, w.strides)
    channels = padded.shape[1]
    kernels = torch.full((channels, 1, *w.kernel), 1 / math.prod(w.kernel))
    return for_rank("conv{}d", padded)(padded, kernels, None, w.strides, 0, w.dilations, channels)


def _means_with_zeros(x: Tensor, w: Window, ceil_mode: int) -> Tensor:
    after = [a + b for a, b in zip(w.after, _overhang(x, w, ceil_mode), strict=True)]
    return _window_means(pad_sides(x, w.before, after), w)


@reads("AveragePool", passes_on_to=window)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Tensor:
    w = window(x, kernel_shape, **geometry)
    if _is_pytorchs(w) and set(w.dilations) == {1}:
        options = bool(ceil_mode), bool(count_include_pad)
        return for_rank("avg_pool{}d", x)(x, w.kernel, w.strides, w.before, *options)
    counted = pad_sides(torch.ones(1, 1, *x.shape[2:]), w.before, w.after, count_include_pad)
    counted = pad_sides(counted, [0] * len(w.kernel), _overhang(x, w, ceil_mode))
    return _means_with_zeros(x, w, ceil_mode) / _window_means(counted, w)


@reads("LpPool", passes_on_to=window)
def norm_pool(
    x: Tensor, *, kernel_shape: list[int], p: int, ceil_mode: int = 0, **geometry: Any
) -> Tensor:
    means = _means_with_zeros(x.abs() ** p, window(x, kernel_shape, **geometry), ceil_mode)
    return (means * math.prod(kernel_shape)) ** (1 / p)


@reads("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    if x.ndim == 4:
        return for_rank("adaptive_avg_pool{}d", x)(x, 1)
    return x.mean(list(range(2, x.ndim)), True)


@reads("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), True)


@reads("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True)


@reads("MaxUnpool", passes_on_to=window)
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    **geometry: Any,
) -> Tensor:
    w = window(x, kernel_shape, **geometry)
    sizes = zip(x.shape[2:], w.strides, w.kernel, w.before, w.after, strict=True)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - b - a for n, s, k, b, a in sizes)]
    return x.new_zeros(math.prod(shape)).scatter(0, places.flatten(), x.flatten()).reshape(shape)
