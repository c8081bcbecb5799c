"""torchvision's compiled operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import rule


@rule("torchvision::deform_conv2d", why="it is a compiled operator")
def deformable_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Samples each tap where its offset points, and mixes the taps with a 1x1 convolution."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, uses_mask = options[6:]
    batch, channels, *sizes = x.shape
    kernel, outputs = weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(batch * offset_groups, *kernel, 2, *outputs)

    coordinates = []
    for axis in (1, 0):  # a grid has x first
        taps = torch.arange(kernel[axis]) * dilation[axis] - padding[axis]
        starts = torch.arange(outputs[axis]) * stride[axis]
        taps, starts = (v if axis else v[:, None] for v in (taps, starts))
        place = offset[:, :, :, axis] + taps[..., None, None] + starts
        coordinates.append((2 * place + 1) / sizes[axis] - 1)
    grid = torch.stack(coordinates, -1).reshape(batch * offset_groups, -1, outputs[1], 2)

    planes = x.reshape(batch * offset_groups, channels // offset_groups, *sizes)
    samples = F.grid_sample(planes, grid, align_corners=False)
    if uses_mask:
        samples = samples * mask.reshape(batch * offset_groups, 1, *samples.shape[2:])
    columns = samples.reshape(batch, -1, *outputs)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)
