"""Special functions, by approximations whose error the tests measure in ncnn.

The polynomials are fitted to PyTorch's float64 functions on first use, so there are no tables.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.logic import below
from patcher.lowering.special_values import blown_up
from patcher.plugins import rule
from patcher.torch_private import without_modes

aten = torch.ops.aten
special = torch.special

ABSENT = "ncnn has no such function"
ERROR = 2e-5
_RELATIVE = f"relative error under {ERROR:g}"
_MIXED = f"error under {ERROR:g}, relative where the value is above 1"
_DEGREE = 14
_SHIFT = 6  # terms that are summed before an asymptotic series takes over
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)


def _horner(coefficients: list[float], x: Tensor) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _coefficients(polynomial: Any) -> list[float]:
    return polynomial.coef.tolist()


def _fitted(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The polynomial that stands in for a smooth `function` on [-1, 1]."""

    @cache
    def coefficients() -> list[float]:
        with without_modes():
            fit = Chebyshev.interpolate(lambda u: function(torch.from_numpy(u)).numpy(), _DEGREE)
        return _coefficients(fit.convert(kind=Polynomial))

    return lambda u: _horner(coefficients(), u)


def _fitted_to_infinity(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The same for x >= 0, where `function` tends to a limit."""
    polynomial = _fitted(lambda u: function(4 * (1 + u) / (1 - u)))
    return lambda x: polynomial(1 - 8 / (x + 4))


def _mix(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`where`, for sides that are both finite."""
    return mask * a + (1 - mask) * b


_erfcx_fit = _fitted_to_infinity(lambda x: special.erfcx(x) * (1 + x))


def _erfcx_of_size(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=1e30)
    return _erfcx_fit(size) / (1 + size)


def _erfc_of_size(x: Tensor) -> Tensor:
    return _erfcx_of_size(x) * (-x.square()).exp()


@rule(aten.erfc, aten.special_erfc, why=ABSENT, limits=_RELATIVE)
def erfc(x: Tensor) -> Tensor:
    tail = _erfc_of_size(x)
    return _mix(below(x, 0), 2 - tail, tail)


@rule(aten.special_erfcx, why=ABSENT, limits=f"{_RELATIVE}, from -9 on")
def erfcx(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x)
    mirrored = 2 * x.clamp(max=0).square().exp() - tail
    return torch.maximum(mirrored * below(x, 0), tail)


@rule(aten.special_log_ndtr, why=ABSENT, limits=_MIXED)
def log_ndtr(x: Tensor) -> Tensor:
    t = x / math.sqrt(2)
    left = (_erfcx_of_size(t) / 2).log() - t.clamp(max=0).square()
    return _mix(below(x, 0), left, (_erfc_of_size(t) / -2).log1p())


def _erfinv_over_x(u: Tensor) -> Tensor:
    x = (-(-(2 * u + 2).square()).expm1()).sqrt()
    return x.erfinv() / x


_erfinv_fit = _fitted(_erfinv_over_x)


def _at_the_ends(inside: Tensor, room: Tensor, sign: Tensor) -> Tensor:
    """`inside` where `room` is above 0, infinite where it is 0, and NaN where it is below."""
    return inside + sign * blown_up(1 - room.sign().sqrt())


@rule(aten.erfinv, aten.special_erfinv, why=ABSENT, limits=_RELATIVE)
def erfinv(x: Tensor) -> Tensor:
    room = (1 - x) * (1 + x)
    depth = (-room.clamp(1e-7, 1).log()).sqrt()
    return _at_the_ends(x * _erfinv_fit(depth / 2 - 1), room, x)


def _normal_quantile_over_depth(u: Tensor) -> Tensor:
    depth = 2 / (u + 1.1)
    return special.ndtri((depth.square() / -2).exp()) / depth


_ndtri_fit = _fitted(_normal_quantile_over_depth)


@rule(aten.special_ndtri, why=ABSENT, limits=_MIXED)
def ndtri(p: Tensor) -> Tensor:
    tail, side = torch.minimum(p, 1 - p), (p - 0.5).sign()
    depth = (tail.clamp(min=2e-38).log() * -2).sqrt()
    return _at_the_ends(-side * depth * _ndtri_fit(2 / depth - 1.1), tail, side)


_i0e_fit = _fitted_to_infinity(lambda x: special.i0e(x) * (1 + x).sqrt())
_i1e_fit = _fitted_to_infinity(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x)


@rule(aten.special_i0e, why=ABSENT, limits=_RELATIVE)
def i0e(x: Tensor) -> Tensor:
    return _i0e_fit(x.abs()) * (1 + x.abs()).rsqrt()


@rule(aten.special_i1e, why=ABSENT, limits=_RELATIVE)
def i1e(x: Tensor) -> Tensor:
    return _i1e_fit(x.abs()) * (1 + x.abs()).rsqrt() * (x / (1 + x.abs()))


@rule(
    aten.i0,
    aten.special_i0,
    aten.special_modified_bessel_i0,
    why=ABSENT,
    limits=f"{_RELATIVE}, up to 88",
)
def i0(x: Tensor) -> Tensor:
    return i0e(x) * x.abs().exp()


@rule(aten.special_i1, aten.special_modified_bessel_i1, why=ABSENT, limits=f"{_RELATIVE}, up to 88")
def i1(x: Tensor) -> Tensor:
    return i1e(x) * x.abs().exp()


@rule(aten.special_spherical_bessel_j0, why=ABSENT, limits=_MIXED)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    size = x.abs().clamp(min=1e-10)
    return size.sin() / size


def _reflection(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where x is negative; 1 - x there and x elsewhere; and pi x, reduced exactly to near 0."""
    is_negative = below(x, 0)
    return (
        is_negative,
        x.abs() + is_negative,
        _mix(is_negative, x - x.round(), x * 0 + 0.5) * math.pi,
    )


_OFF_THE_POLES = f"{_MIXED}; not at the poles"


@rule(aten.lgamma, why=ABSENT, limits=_OFF_THE_POLES)
def lgamma(x: Tensor) -> Tensor:
    is_negative, z, angle = _reflection(x.float())
    far = z + 4
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2
    stirling = stirling + _horner(terms, far.square().reciprocal()) / far
    value = stirling - (z * (z + 1)).log() - ((z + 2) * (z + 3)).log()
    return _mix(is_negative, math.log(math.pi) - angle.sin().abs().log() - value, value)


@rule(aten.digamma, aten.special_digamma, why=ABSENT, limits=_OFF_THE_POLES)
def digamma(x: Tensor) -> Tensor:
    is_negative, z, angle = _reflection(x.float())
    far = z + _SHIFT
    terms = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    value = far.log() - 0.5 / far - _horner(terms, far.square().reciprocal())
    value = value - sum((z + k).reciprocal() for k in range(_SHIFT))
    return value - is_negative * math.pi * angle.cos() / angle.sin()


@rule(aten.special_zeta, why=ABSENT, limits=f"{_RELATIVE}, for s above 1 and q above 0")
def zeta(s: Tensor | int, q: Tensor | float) -> Tensor:
    """Euler-Maclaurin summation."""
    q = as_tensor(q).float()
    far = q + _SHIFT
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * ((s + 2 * k - 1) * (s + 2 * k)) / far.square()
    return sum(((q + k).reciprocal() ** s for k in range(_SHIFT)), tail * far.reciprocal() ** s)


@rule(
    aten.polygamma,
    aten.special_polygamma,
    why=ABSENT,
    limits=f"{_OFF_THE_POLES}, nor near a root below 0",
)
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return digamma(x)
    is_negative, z, angle = _reflection(x.float())
    value = zeta(order + 1, z) * ((-1) ** (order + 1) * math.factorial(order))
    derivative = Polynomial([0, 1])  # of the cotangent, as a polynomial in the cotangent
    for _ in range(order):
        derivative = -Polynomial([1, 0, 1]) * derivative.deriv()
    pole = _horner(_coefficients(derivative * np.pi ** (order + 1)), angle.cos() / angle.sin())
    return _mix(is_negative, (-1) ** order * value - pole, value)
