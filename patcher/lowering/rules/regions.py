"""Means over the bins of regions of an image, for torchvision's operator and for ONNX's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.plugins import rule

_NEAR_A_PIXEL = 5  # samples are over half a pixel apart, so no more lie within a pixel of it


def _places(start: Tensor, length: Tensor, count: int, size: Any) -> tuple[Tensor, Tensor]:
    """Along one side: where each region's samples are read, and whether they count."""
    at = start + (torch.arange(count) + 0.5) / count * length
    return at.clamp(min=0).clamp(max=size - 1), ((at >= -1) & (at <= size)).float()


def _sampled(x: Tensor, images: Tensor, sides: list[Any], ratio: int) -> Tensor:
    """With `ratio` samples along each side of a bin. The images lie one above the other."""
    batch, channels, height, width = x.shape
    (down, is_row), (across, is_column) = (
        _places(start, length, bins * ratio, size) for start, length, bins, size in sides
    )
    # A sample that does not count is read far outside, where there are only zeros.
    down = (2 * (down + images[:, None] * height) + 1) / (batch * height) - 1 + 4 * (1 - is_row)
    across = (2 * across + 1) / width - 1 + 4 * (1 - is_column)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[..., None]), -1)
    planes = x.transpose(0, 1).flatten(1, 2)[None]
    samples = F.grid_sample(planes, grid.flatten(0, 1)[None], align_corners=False)
    y = F.avg_pool2d(samples, ratio)
    return y.reshape(channels, -1, sides[0][2], sides[1][2]).transpose(0, 1)


def _shares(start: Tensor, length: Tensor, bins: int, size: Any) -> Tensor:
    """[regions, bins, size]: what each pixel adds to a bin that has a sample for each pixel."""
    samples = (length / bins).ceil()[..., None, None]
    gap = (length / bins)[..., None, None].clamp(min=1e-6) / samples.clamp(min=1)
    first = (start + torch.arange(bins) * (length / bins))[..., None, None] + gap / 2
    pixels = torch.arange(size)[:, None]
    numbers = ((pixels - 1 - first) / gap).floor().clamp(min=0) + torch.arange(_NEAR_A_PIXEL)
    at = first + numbers * gap
    nearness = (1 - (at.clamp(min=0).clamp(max=size - 1) - pixels).abs()).relu()
    counts = (numbers < samples) & (at >= -1) & (at <= size)
    return (nearness * counts).sum(-1) / samples[..., 0].clamp(min=1)


def region_means(
    x: Tensor, images: Tensor, boxes: Tensor, bins: tuple[int, int], ratio: int, aligned: bool
) -> Tensor:
    """`boxes` are in pixels of `x`, and `images` says which image each is in."""
    batch, channels, height, width = x.shape
    starts, ends = (boxes - 0.5 * aligned).chunk(2, 1)
    left, top = starts.chunk(2, 1)
    across, down = (ends - starts if aligned else (ends - starts).clamp(min=1)).chunk(2, 1)
    sides = [(top, down, bins[0], height), (left, across, bins[1], width)]
    if ratio > 0:
        return _sampled(x, images, sides, ratio)
    rows, columns = (_shares(*side) for side in sides)
    rows = rows[:, :, None] * (images[:, None] == torch.arange(batch))[:, None, :, None]
    strips = rows.flatten(2).flatten(0, 1) @ x.permute(0, 2, 1, 3).reshape(batch * height, -1)
    y = strips.reshape(-1, bins[0] * channels, width) @ columns.mT
    return y.unflatten(1, (bins[0], channels)).transpose(1, 2)


@rule("torchvision::roi_align", why="it is a compiled operator")
def roi_align(x: Tensor, regions: Tensor, scale: float, high: int, wide: int, *rest: Any) -> Tensor:
    return region_means(x, regions[:, 0].trunc(), regions[:, 1:] * scale, (high, wide), *rest)
