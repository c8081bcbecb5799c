"""Convolutions in every form, and those whose weights are computed at run time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.operators import per_axis
from patcher.lowering.operands import along, is_constant, result_shape, with_rank, with_size
from patcher.lowering.rules import alias
from patcher.plugins import rule

aten = torch.ops.aten

_MOST_SHIFTS = 8
_PLAIN = {1: aten.conv1d.default, 2: aten.conv2d.default, 3: aten.conv3d.default}
_TRANSPOSED = {1: aten.conv_transpose1d, 2: aten.conv_transpose2d, 3: aten.conv_transpose3d}


def pad_sides(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    """Pads the last axes, which are given in their own order."""
    pairs = reversed(list(zip(before, after, strict=True)))
    return F.pad(x, [amount for pair in pairs for amount in pair], value=value)


@alias(aten.conv1d, aten.conv2d, aten.conv3d)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    count = weight.ndim - 2
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        x = pad_sides(x, [span // 2 for span in spans], [span - span // 2 for span in spans])
    padding = per_axis(0 if isinstance(padding, str) else padding, count)
    x = x if x.ndim == weight.ndim else x[None]
    if is_constant(weight, bias):
        y = _PLAIN[count](x, weight, bias, stride, padding, dilation, groups)
    else:
        y = aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * count, groups)
    return y.reshape(result_shape())


@alias(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    extra: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    count = weight.ndim - 2
    stride, padding, extra, dilation = (
        per_axis(v, count) for v in (stride, padding, extra, dilation)
    )
    x = x if x.ndim == weight.ndim else x[None]
    if is_constant(weight, bias):
        y = _TRANSPOSED[count](x, weight, bias, stride, padding, extra, groups, dilation)
    else:
        y = aten.convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)
    return y.reshape(result_shape())


@alias(aten._convolution, aten.convolution)
def traced_convolution(*args: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = args[:9]
    if transposed:
        return transposed_convolution(x, weight, bias, stride, padding, extra, groups, dilation)
    return convolution(x, weight, bias, stride, padding, dilation, groups)


@alias(aten._convolution_mode)
def traced_same_convolution(*args: Any) -> Tensor:
    return convolution(*args)


@rule(aten.convolution, why="pnnx takes the first axis of computed weights for a batch")
def computed_convolution(*args: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = args
    if is_constant(weight, bias):
        return NotImplemented
    count = weight.ndim - 2
    stride, padding, extra, dilation = (
        per_axis(v, count) for v in (stride, padding, extra, dilation)
    )
    if is_constant(weight):
        y = aten.convolution(x, weight, None, stride, padding, dilation, transposed, extra, groups)
    elif transposed:
        spans = [
            d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)
        ]
        x = pad_sides(_spread(x, stride), spans, [s + e for s, e in zip(spans, extra, strict=True)])
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        y = _by_product(x, weight.flip(list(range(2, weight.ndim))), [1] * count, dilation, groups)
    else:
        y = _by_product(pad_sides(x, padding, padding), weight, stride, dilation, groups)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _spread(x: Tensor, stride: list[int]) -> Tensor:
    """Puts `stride - 1` zeros between neighbours."""
    for dim, step in enumerate(stride, 2):
        spaced = x.unsqueeze(dim + 1)
        zeros = x.new_zeros(with_size(spaced.shape, dim + 1, step - 1))
        spaced = torch.cat([spaced, zeros], dim + 1).flatten(dim, dim + 1)
        x = spaced.narrow(dim, 0, (x.shape[dim] - 1) * step + 1)
    return x


def _by_product(
    x: Tensor, weight: Tensor, stride: list[int], dilation: list[int], groups: int
) -> Any:
    """The weights times the unfolded windows of an input that is already padded."""
    shape = result_shape()
    if weight.ndim == 3:
        x = x[:, :, None]
        weight = weight[:, :, None]
        stride = [1, *stride]
        dilation = [1, *dilation]
    if weight.ndim == 5:  # Unfold is 2-D: the depth joins the batch, and its taps the channels
        taps = [
            x[:, :, tap * dilation[0] :: stride[0]][:, :, : shape[2]]
            for tap in range(weight.shape[2])
        ]
        x = torch.stack(taps, 2).flatten(1, 2).transpose(1, 2).flatten(0, 1)
        weight = weight.flatten(1, 2)
    windows = F.unfold(x, weight.shape[2:], tuple(dilation[-2:]), 0, tuple(stride[-2:]))
    y = weight.reshape(groups, shape[1] // groups, -1) @ windows.unflatten(1, (groups, -1))
    if len(shape) == 5:
        y = y.reshape(shape[0], shape[2], shape[1], math.prod(shape[3:])).transpose(1, 2)
    return y.reshape(shape)


@alias(aten.im2col)
def unfold_windows(x: Tensor, *options: Any) -> Tensor:
    return aten.im2col(with_rank(x, 4), *options).reshape(result_shape())


@rule(aten.col2im, why="ncnn's Fold takes fixed sizes, and a scatter would be quadratic")
def fold_windows(x: Tensor, sizes: Any, *settings: Any) -> Tensor:
    """An overlap-add along the width, and then one along the height."""
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in settings)
    rows = zip(sizes, kernel, dilation, padding, stride, strict=True)
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in rows]
    x = x.float().reshape(-1, *kernel, *counts).transpose(2, 3)
    for axis in (1, 0):
        line = _overlap_add(x.flatten(0, -3), dilation[axis], stride[axis])
        line = F.pad(line, (0, stride[axis]))[:, padding[axis] : padding[axis] + sizes[axis]]
        x = line.reshape(*x.shape[:-2], sizes[axis]).movedim(-1, 1)
    return x.reshape(x.shape[0], sizes[0], sizes[1]).reshape(result_shape())


def _overlap_add(windows: Tensor, dilation: int, hop: int) -> Tensor:
    """From [rows, taps, windows]. Each window is cut into pieces of one hop, which then line up."""
    rows, taps, count = windows.shape
    if dilation > 1:
        windows = F.pad(windows[:, :, None], (0, 0, 0, dilation - 1)).flatten(1, 2)
        windows, taps = windows[:, : (taps - 1) * dilation + 1], (taps - 1) * dilation + 1
    pieces = -(-taps // hop)
    windows = F.pad(windows, (0, 0, 0, pieces * hop - taps)).reshape(rows, pieces, hop, count)
    if pieces > _MOST_SHIFTS:
        summed = F.conv_transpose2d(windows, torch.eye(pieces)[:, None, None])[:, 0]
    else:
        summed = sum(F.pad(windows[:, n], (n, pieces - 1 - n)) for n in range(pieces))  # type: ignore[assignment]
    return summed.mT.flatten(1)
