"""Pooling over regions of an image."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.lowering.rules.regions import region_means
from patcher.onnx.choices import assume
from patcher.onnx.operators.registry import choose, reads

_MOST_SAMPLES = 8  # along a side of a bin, where their number follows the region's size


@dataclass(frozen=True)
class _Taps:
    """Along one side: the pixels that each region reads, two for each sample of each bin."""

    places: Tensor  # [regions, bins * taps]
    weights: Tensor  # the same


def _taps(start: Tensor, length: Tensor, bins: int, size: Any, ratio: int) -> _Taps:
    if ratio > 0:
        most, samples = ratio, torch.full_like(length, ratio)
    else:
        most, samples = _MOST_SAMPLES, (length / bins).ceil().clamp(min=1)
        assume(f"a bin is at most {most} pixels long", samples > most)
    numbers = torch.arange(most).repeat(bins)
    within = (torch.minimum(numbers, samples - 1) + 0.5) / samples  # spare ones repeat the last
    at = start + (torch.arange(bins).repeat_interleave(most) + within) * (length / bins)
    is_inside = (at >= -1) & (at <= size) & (length > 0 if ratio <= 0 else True)
    at = at.clamp(min=0).clamp(max=size - 1)
    low = at.floor()
    places = torch.stack([low, (low + 1).clamp(max=size - 1)], 2).flatten(1).long()
    weights = torch.stack([1 - (at - low), at - low], 2) * is_inside[..., None]
    return _Taps(places, weights.flatten(1))


@reads(
    "RoiAlign",
    chooses=True, limits=f"for max with no sampling_ratio, bins of at most {_MOST_SAMPLES} pixels",
)  # fmt: skip
def align_regions(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    if choose("mode", mode, {"avg": True, "max": False}):
        bins = output_height, output_width
        return region_means(x, images, regions * spatial_scale, bins, sampling_ratio, bool(shift))
    starts, ends = (regions * spatial_scale - shift).chunk(2, 1)
    left, top = starts.chunk(2, 1)
    across, down = (ends - starts if shift else (ends - starts).clamp(min=1)).chunk(2, 1)
    _, channels, height, width = x.shape
    rows = _taps(top, down, output_height, height, sampling_ratio)
    columns = _taps(left, across, output_width, width, sampling_ratio)
    rows = _Taps(rows.places + images[:, None] * height, rows.weights)
    planes = x.transpose(0, 1).flatten(1, 2)  # the images lie one above the other
    taken = planes[:, rows.places[:, :, None], columns.places[:, None]]
    y = taken * (rows.weights[:, :, None] * columns.weights[:, None])
    y = y.flatten(0, 1).unflatten(2, (output_width, -1)).amax(3)
    y = y.unflatten(1, (output_height, -1)).amax(2)
    return y.unflatten(0, (channels, -1)).transpose(0, 1)
