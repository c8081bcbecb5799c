"""Resizing, and sampling at coordinates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.size_arithmetic import as_written
from patcher.graph.sizes import is_fixed, is_one, same_sizes, settle
from patcher.onnx.operators.registry import choose, reads

_ROUNDINGS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
}
_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_PYTORCHS_CUBIC = -0.75


@dataclass(frozen=True)
class _Axis:
    place: int
    before: Any
    after: Any
    factor: Any  # None if the sizes give it
    region: tuple[float, float]

    @property
    def scale(self) -> Any:
        return self.after / self.before if self.factor is None else self.factor

    @property
    def is_whole(self) -> bool:
        """Whether each element becomes the same number of elements, at every size."""
        if self.factor is not None:
            return is_fixed(self.factor) and self.factor % 1 == 0
        return is_fixed(self.after % self.before) and self.after % self.before == 0

    def coordinates(self, grid: str) -> Tensor:
        """Where in the input each element of the result lies."""
        at, last = torch.arange(self.after).float(), self.before - 1
        if grid == "tf_crop_and_resize":
            start, end = self.region
            share = at + 0.5 if is_one(self.after) else at / (self.after - 1)
            return share * ((end - start) * last) + start * last
        if is_one(self.after) and grid in ("pytorch_half_pixel", "align_corners"):
            return at
        if grid == "align_corners":
            return at * last / (self.after - 1)
        offset = choose(
            "coordinate_transformation_mode",
            grid,
            {**dict.fromkeys(_HALF_PIXEL, 0.5), "tf_half_pixel_for_nn": 0.5, "asymmetric": 0},
        )
        at = (at + offset) / self.scale
        if grid == "half_pixel_symmetric":
            at = at + (self.before - self.after / self.scale) / 2
        return at - 0.5 if grid in _HALF_PIXEL else at


@dataclass(frozen=True)
class _Method:
    mode: str
    grid: str
    rounding: str
    cubic: float
    exclude_outside: bool
    antialias: bool

    def nearest(self, axis: _Axis) -> Tensor:
        rounded = choose("nearest_mode", self.rounding, _ROUNDINGS)(axis.coordinates(self.grid))
        return rounded.clamp(min=0).clamp(max=axis.before - 1).long()

    def taps(self, axis: _Axis) -> tuple[Tensor, Tensor]:
        """For each element of the result, the places that it reads and their weights."""
        if self.antialias and not is_fixed(axis.scale):
            raise Unsupported("with antialias=1 it needs a scale that is the same at every size")
        squeeze = min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil(choose("mode", self.mode, {"linear": 1, "cubic": 2}) / squeeze)
        at = axis.coordinates(self.grid)[:, None]
        places = at.floor() + torch.arange(1 - reach, reach + 1)
        weights = self._kernel((places - at).abs() * squeeze)
        if self.exclude_outside:
            weights = weights * ((places >= 0) & (places < axis.before))
        if self.exclude_outside or self.antialias:
            weights = weights / weights.sum(1, keepdim=True)
        return places.clamp(min=0).clamp(max=axis.before - 1).long(), weights

    def _kernel(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return (1 - distance).relu()
        near, far, a = distance.clamp(max=1), distance.clamp(1, 2), self.cubic
        return ((a + 2) * near - (a + 3)) * near * near + 1 + a * (far - 1) * (far - 2) ** 2

    def is_pytorchs(self, axis: _Axis) -> bool:
        """Whether `F.interpolate` does the same, which can become ncnn's Interp."""
        is_exact = axis.factor is None or axis.is_whole
        if is_fixed(axis.before, axis.after, axis.factor):
            is_exact = is_exact or axis.before * axis.factor == axis.after
            if self.mode == "nearest":
                places = torch.arange(axis.after) * axis.before // axis.after
                return is_exact and torch.equal(self.nearest(axis), places)
        if self.mode == "nearest":
            if (self.grid, self.rounding) == ("asymmetric", "floor"):
                return True
            is_centred = self.grid in _HALF_PIXEL and self.rounding.startswith("round")
            return axis.is_whole and is_centred
        if self.antialias or (self.mode == "cubic" and self.cubic != _PYTORCHS_CUBIC):
            return False
        if self.exclude_outside and self.mode == "cubic":
            return False
        if self.grid == "pytorch_half_pixel" and is_one(axis.after):
            return False
        if self.grid == "half_pixel_symmetric":
            return is_exact
        return self.grid in (*_HALF_PIXEL, "align_corners")


@reads("Resize", limits="antialiasing by a scale that does not vary")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str = "floor",
    cubic_coeff_a: float = _PYTORCHS_CUBIC,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    grid, places = coordinate_transformation_mode, [a % x.ndim for a in axes or range(x.ndim)]
    method = _Method(
        mode, grid, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias)
    )
    count, is_cropping = len(places), grid == "tf_crop_and_resize"
    corners = roi.tolist() if is_cropping else [0] * count + [1] * count
    targets = _targets([x.shape[a] for a in places], scales, sizes, keep_aspect_ratio_policy)
    changed = [
        _Axis(a, x.shape[a], after, factor, (corners[i], corners[i + count]))
        for i, (a, (after, factor)) in enumerate(zip(places, targets, strict=True))
        if not same_sizes([x.shape[a]], [after])
        or not (factor is None or is_one(factor))
        or (corners[i], corners[i + count]) != (0, 1)
    ]
    is_spatial = 3 <= x.ndim <= (4 if mode == "cubic" else 5) and all(a.place > 1 for a in changed)
    if changed and is_spatial and not is_cropping and all(map(method.is_pytorchs, changed)):
        return _cast_back(_interpolate(x.float(), changed, method), x.dtype)
    y = x if mode == "nearest" else x.float()
    for axis in changed:
        y = _resample(y, axis, method)
    for axis in changed if is_cropping else ():
        at = axis.coordinates(grid).reshape(-1, *[1] * (x.ndim - 1 - axis.place))
        y = y.masked_fill((at < 0) | (at > axis.before - 1), extrapolation_value)
    return _cast_back(y, x.dtype)


def _cast_back(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y if dtype.is_floating_point else y.to(dtype)


def _targets(before: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, Any]]:
    """The new size of each axis, with its factor if that is not the ratio of the sizes."""
    if not sizes:
        return [_scaled(n, s) for n, s in zip(before, scales, strict=True)]
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    if pick := choose("keep_aspect_ratio_policy", policy, policies):
        factor = pick(size / n for size, n in zip(sizes, before, strict=True))
        return [(math.floor(n * factor + 0.5), factor) for n in before]
    return [(size, None) for size in sizes]


def _scaled(size: Any, factor: Any) -> tuple[Any, Any]:
    if is_fixed(size, factor):
        return int(np.float32(settle(size)) * np.float32(factor)), factor
    if not is_fixed(factor):
        return math.floor(size * factor), factor
    ratio = as_written(np.float32(factor))
    return size * ratio.numerator // ratio.denominator, float(ratio)


def _interpolate(x: Tensor, changed: list[_Axis], method: _Method) -> Tensor:
    sizes, factors = list(x.shape[2:]), [1.0] * (x.ndim - 2)
    for axis in changed:
        sizes[axis.place - 2], factors[axis.place - 2] = axis.after, axis.factor
    is_aligned = method.grid == "align_corners"
    by_factor = all(axis.factor is not None for axis in changed) and not is_aligned
    if by_factor and is_fixed(*sizes):  # PyTorch rounds the product in float64
        by_factor = all(int(axis.before * axis.factor) == axis.after for axis in changed)
    target = {"scale_factor": factors} if by_factor and is_fixed(*factors) else {"size": sizes}
    if method.mode == "nearest":
        return F.interpolate(x, **target)
    if method.mode == "cubic" and x.ndim == 3:
        return _resample(x, changed[0], method)
    mode = ("", "bi", "tri")[x.ndim - 3] + method.mode
    return F.interpolate(x, **target, mode=mode, align_corners=is_aligned)


def _resample(x: Tensor, axis: _Axis, method: _Method) -> Tensor:
    if method.mode == "nearest":
        return x.index_select(axis.place, method.nearest(axis))
    places, weights = method.taps(axis)
    rows = x.movedim(axis.place, -1)
    if is_fixed(axis.before, axis.after, axis.scale):
        matrix = torch.zeros(axis.after, axis.before).scatter_add(1, places, weights)
        return F.linear(rows, matrix).movedim(-1, axis.place)
    taken = rows.index_select(-1, places.T.flatten()).unflatten(-1, (-1, axis.after))
    return (taken * weights.T).sum(-2).movedim(-1, axis.place)


@reads("Upsample")
@reads("Resize", until=10)
def upsample(x: Tensor, scales: list[float], *, mode: str) -> Tensor:
    # onnxruntime rounds up where these old forms shrink a tensor.
    rounding = "ceil" if is_fixed(*scales) and min(scales) < 1 else "floor"
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return resize(x, None, scales, mode=mode, **options)  # type: ignore[arg-type]


@reads("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@reads("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))
