"""Convolutions."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import settle
from patcher.onnx.operators.registry import reads
from patcher.onnx.operators.shapes import pad_sides
from patcher.onnx.operators.windows import halves, window

# The weights' shape gives the kernel's.
CONVOLUTION: dict[str, Any] = {"passes_on_to": window, "no_effect": ["kernel_shape"]}


def for_rank(name: str, x: Tensor) -> Any:
    if not 3 <= x.ndim <= 5:
        raise Unsupported(f"it slides along {x.ndim - 2} axes, and ncnn along at most 3")
    return getattr(F, name.format(x.ndim - 2))


@reads("Conv", **CONVOLUTION)
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    w = window(x, weight.shape[2:], **geometry)
    x, padding = (x, w.before) if w.is_even else (pad_sides(x, w.before, w.after), 0)
    return for_rank("conv{}d", x)(x, weight, bias, w.strides, padding, w.dilations, group)


@reads("ConvTranspose", **CONVOLUTION)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **geometry: Any,
) -> Tensor:
    w, count = window(x, weight.shape[2:], **geometry), x.ndim - 2
    before, after, extra = w.before, w.after, output_padding or [0] * count
    if output_shape or auto_pad.startswith("SAME"):
        stretched = [n * s for n, s in zip(x.shape[2:], w.strides, strict=True)]
        wanted = output_shape[-count:] if output_shape else stretched
        sizes = zip(stretched, w.strides, w.spans, extra, wanted, strict=True)
        totals = [settle(n - s + span + e - size) for n, s, span, e, size in sizes]
        side = auto_pad if auto_pad == "SAME_UPPER" else "SAME_LOWER"
        before, _ = halves([max(total, 0) for total in totals], side)
        after = [total - n for total, n in zip(totals, before, strict=True)]
        if not output_shape:  # a kernel that is shorter than its stride leaves the end short
            after = [max(n, 0) for n in after]
    # PyTorch cuts both sides alike, and then adds less than a stride to the end.
    cuts = [n - e for n, e in zip(after, extra, strict=True)]
    padding = [max(min(b, c + s - 1), 0) for b, c, s in zip(before, cuts, w.strides, strict=True)]
    added = [min(max(p - c, 0), s - 1) for p, c, s in zip(padding, cuts, w.strides, strict=True)]
    left = [p - b for p, b in zip(padding, before, strict=True)]
    right = [p - a - c for p, a, c in zip(padding, added, cuts, strict=True)]
    grows = any(n > 0 for n in right)
    function = for_rank("conv_transpose{}d", x)
    y = function(x, weight, None if grows else bias, w.strides, padding, added, group, w.dilations)
    y = pad_sides(y, left, right)
    return y + bias.reshape(-1, *[1] * count) if grows and bias is not None else y


@reads("DeformConv", **CONVOLUTION, limits="two axes")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Tensor:
    if x.ndim != 4:
        raise Unsupported("it slides along other than two axes")
    w = window(x, weight.shape[2:], **geometry)
    batch, taps, (height, width) = x.shape[0], math.prod(w.kernel), offset.shape[2:]
    shifts = offset.reshape(batch * offset_group, taps, 2, height, width).unbind(2)
    taps_at = torch.cartesian_prod(*map(torch.arange, w.kernel)).T[..., None, None]
    starts = torch.arange(height)[:, None], torch.arange(width)
    rows, columns = (
        shifts[i] + (starts[i] * w.strides[i] - w.before[i] + taps_at[i] * w.dilations[i])
        for i in (0, 1)
    )
    grid = torch.stack([(2 * columns + 1) / x.shape[3] - 1, (2 * rows + 1) / x.shape[2] - 1], -1)
    planes = x.reshape(batch * offset_group, -1, *x.shape[2:])
    taken = F.grid_sample(planes, grid.flatten(2, 3), align_corners=False)
    if mask is not None:
        taken = taken * mask.reshape(batch * offset_group, 1, taps, -1)
    taken = taken.reshape(batch, -1, height, width)
    return F.conv2d(taken, weight.flatten(1)[..., None, None], bias, groups=group)


@reads("Col2Im", passes_on_to=window)
def columns_to_image(
    x: Tensor, image_shape: list[int], block_shape: list[int], **geometry: Any
) -> Tensor:
    """Each column is spread by a transposed convolution whose kernels have a single one."""
    w, taps = window(x, block_shape, **geometry), math.prod(block_shape)
    padded = [n + b + a for n, b, a in zip(image_shape, w.before, w.after, strict=True)]
    counts = [(n - span) // s + 1 for n, span, s in zip(padded, w.spans, w.strides, strict=True)]
    channels, x = x.shape[1] // taps, x.unflatten(2, counts)
    kernels = torch.eye(taps).repeat(channels, 1).reshape(-1, 1, *block_shape)
    y = for_rank("conv_transpose{}d", x)(x, kernels, None, w.strides, 0, 0, channels, w.dilations)
    ends = [n + b - size for n, b, size in zip(image_shape, w.before, y.shape[2:], strict=True)]
    return pad_sides(y, [-n for n in w.before], ends)
