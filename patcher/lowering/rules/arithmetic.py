"""Arithmetic that pnnx has no form for, or that ncnn gets wrong."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patcher.lowering.bounds import SMALLEST
from patcher.lowering.native import is_plain_number
from patcher.lowering.operands import (
    along,
    is_constant,
    replaced_operator,
    result_shape,
    result_type,
)
from patcher.lowering.rules import alias
from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.logic import below
from patcher.lowering.special_values import (
    HUGE,
    at_runtime,
    blown_up,
    holds_infinity,
    is_unsafe_divisor,
    poles_handled,
)
from patcher.plugins import rule

aten = torch.ops.aten

_MOST_MULTIPLIED = 64
_NAN_AT_POLE = "ncnn gives NaN where the result is infinite"


def _combined(op: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Tensor:
    """`op` on operands of any kind: bools, dynamic sizes, and infinities, which crash pnnx."""
    a, b = (_operand(x) for x in (as_tensor(a), b))
    if isinstance(b, Tensor):
        a, b = (_finite_or_computed(x, other) for x, other in ((a, b), (b, a)))
    return op(a, b)


def _operand(x: Any) -> Any:
    if not isinstance(x, Tensor) and is_plain_number(x):
        return +x  # which makes an int of a bool
    x = as_tensor(x)
    return x.float() if x.dtype == torch.bool else x


def _finite_or_computed(x: Tensor, other: Tensor) -> Tensor:
    is_special = is_constant(x) and x.numel() == 1 and not x.isfinite()
    return at_runtime(x, other) if is_special else x


@alias(aten.add.Tensor, aten.add.Scalar)
def add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    if result_type().dtype == torch.bool:
        return _combined(aten.maximum, a, as_tensor(b))
    return _combined(aten.add.Tensor, a, b * alpha if alpha != 1 else b)


@alias(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return _combined(aten.sub.Tensor, a, b * alpha if alpha != 1 else b)


@alias(aten.rsub)
def rsub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return sub(b, a, alpha)


@alias(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Any, b: Any) -> Tensor:
    return _combined(aten.mul.Tensor, a, b)


@alias(aten.div, aten.true_divide)
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        return torch.floor_divide(a, b) if rounding_mode == "floor" else _truncating_divide(a, b)
    return _combined(_quotient, a, b)


def _quotient(a: Tensor, b: Any) -> Tensor:
    is_unsafe = is_unsafe_divisor(b)
    with poles_handled():
        return through_zero(lambda x: a / x, as_tensor(b).float()) if is_unsafe else aten.div(a, b)


def through_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a function that falls as 1 / x does, and is infinite at zero, where ncnn gives NaN."""
    is_zero = 1 - x.sign().abs()
    finite = x.clamp(-HUGE, HUGE) if holds_infinity(x) else x
    with poles_handled():
        return function(finite + is_zero) * (1 + blown_up(is_zero))


@rule(aten.reciprocal, why=_NAN_AT_POLE)
def reciprocal(x: Tensor) -> Tensor:
    return through_zero(torch.reciprocal, x.float())


@rule(aten.rsqrt, why=_NAN_AT_POLE)
def inverse_root(x: Tensor) -> Tensor:
    return through_zero(torch.rsqrt, x.float())


@alias(aten.maximum, aten.max.other)
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return _combined(aten.maximum, a, b)


@alias(aten.minimum, aten.min.other)
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return _combined(aten.minimum, a, b)


@alias(aten.clamp, aten.clamp_min, aten.hardtanh)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if not isinstance(low, Tensor) and is_constant(low) and low == -math.inf:
        low = None
    if not isinstance(high, Tensor) and is_constant(high) and high == math.inf:
        high = None
    bounds = [bound for bound in (low, high) if bound is not None]
    if bounds and all(not isinstance(b, Tensor) and is_plain_number(b) for b in bounds):
        return x.clamp(low, high)
    x = x if low is None else torch.maximum(x, as_tensor(low))
    return x if high is None else torch.minimum(x, as_tensor(high))


@alias(aten.clamp_max)
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return clamp(x, None, high)


@rule(aten.floor_divide, why="ncnn's division is approximate, so exact multiples fall a step short")
def floor_divide(a: Any, b: Any) -> Tensor:
    a, b = as_tensor(a).float(), as_tensor(b).float()
    guess = (a / b).floor()
    rest = (a - guess * b) * b.sign()
    return guess + 1 - below(rest, b.abs()) - below(rest, 0)


def _truncating_divide(a: Any, b: Any) -> Tensor:
    a, b = as_tensor(a).float(), as_tensor(b).float()
    return torch.floor_divide(a.abs(), b.abs()) * a.sign() * b.sign()


@rule(aten.remainder, why="ncnn's remainder rounds the quotient to the nearest number")
def remainder(a: Any, b: Any) -> Tensor:
    return as_tensor(a).float() - floor_divide(a, b) * b


@rule(aten.fmod, why="ncnn's fmod is a whole step off on exact multiples")
def fmod(a: Tensor, b: Any) -> Tensor:
    return a.float() - _truncating_divide(a, b) * b


@rule(aten.round.decimals, why="pnnx ignores `decimals`")
def round_decimals(x: Tensor, decimals: int) -> Tensor:
    if decimals < 0:
        return (x / 10**-decimals).round() * 10**-decimals
    return (x * 10**decimals).round() / 10**decimals


@rule(aten.pow, why="ncnn's pow is wrong for a base that is not above zero")
def power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) and is_constant(exponent) and exponent.numel() == 1:
        return power(base, exponent.item()).expand(result_shape())
    base = as_tensor(base).float()
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return base.sqrt() if exponent > 0 else base.rsqrt()
        if exponent % 1 == 0 and abs(exponent) <= _MOST_MULTIPLIED:
            product = _multiplied(base, abs(int(exponent)))
            return product.reciprocal() if exponent < 0 else product
    result = _any_power(base, as_tensor(exponent).float())
    return result if result_type().dtype.is_floating_point else result.round()


def _multiplied(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else torch.ones_like(x)
    square = _multiplied(x, count // 2).square()
    return square * x if count % 2 else square


def _any_power(base: Tensor, exponent: Tensor) -> Tensor:
    magnitude = (base.abs().clamp(min=SMALLEST).log() * exponent).exp()
    is_negative, is_zero = below(base, 0), 1 - base.sign().abs()
    is_fraction = (exponent - exponent.floor()).sign()
    is_odd = exponent.floor() - 2 * (exponent * 0.5).floor()
    sign = 1 - is_negative * (2 * is_odd) - is_zero * below(0, exponent)
    # The root is 1, or NaN for a fractional power of a negative number.
    return magnitude * sign * (1 - is_negative * (2 * is_fraction)).sqrt()


@rule(aten.logaddexp, why="ncnn's logaddexp is NaN when both operands are minus infinity")
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    larger = torch.maximum(a, b)
    return larger + (torch.minimum(a, b) - larger.clamp(-3e38, 3e38)).exp().log1p()


@rule(aten.log, aten.log10, why=_NAN_AT_POLE)
def log(x: Tensor) -> Tensor:
    x = x.float()
    return replaced_operator()(x.clamp(min=SMALLEST)) + _below_domain(x)


@rule(aten.log1p, why=_NAN_AT_POLE)
def log1p(x: Tensor) -> Tensor:
    with poles_handled():
        return x.float().clamp(min=-0.9999999).log1p() + _below_domain(x + 1.0)


def _below_domain(x: Tensor) -> Tensor:
    """Zero where `x` is positive, minus infinity where it is zero, and NaN where it is negative."""
    return blown_up(x.sign().sqrt() - 1)


@rule(aten.log2, why="pnnx does not convert log2")
def log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)


@rule(aten.exp2, why="pnnx does not convert exp2")
def exp2(x: Tensor) -> Tensor:
    return (x * math.log(2)).exp()


@rule(aten.hypot, why="pnnx does not convert hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    scale = torch.maximum(a.abs(), b.abs()).clamp(min=1e-30)
    return ((a / scale).square() + (b / scale).square()).sqrt() * scale


@rule(aten.lerp, why="pnnx does not convert lerp")
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start + weight * (end - start)


@rule(aten.ldexp, why="pnnx does not convert ldexp")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * exponent.exp2()


@rule(aten.frexp, why="ncnn cannot read the bits of a float", limits="normal numbers")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    guess = x.abs().clamp(min=SMALLEST).log2().round()
    exponent = (guess + 1 - below(x.abs() * (-guess).exp2(), 1 - 1e-6)) * x.sign().abs()
    return x * (-exponent).exp2(), exponent


@rule(aten.fmax, why="ncnn's maximum has no rule for NaN")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@rule(aten.fmin, why="ncnn's minimum has no rule for NaN")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@rule(
    aten.nextafter,
    why="ncnn cannot read the bits of a float",
    limits="within 2 units of the last place",
)
def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    return x + (towards - x).sign() * (x.abs() * 9e-8).clamp(min=SMALLEST)


@rule(aten.angle, why="pnnx does not convert angle")
def real_angle(x: Tensor) -> Tensor:
    return below(x.float(), 0) * math.pi


@rule(
    aten.fake_quantize_per_tensor_affine,
    aten.fake_quantize_per_channel_affine,
    why="pnnx does not convert fake quantisation",
)
def fake_quantize(x: Tensor, scale: Any, zero_point: Any, *rest: int) -> Tensor:
    *channel_axis, low, high = rest
    if channel_axis:
        scale, zero_point = (along(v, channel_axis[0], x.ndim) for v in (scale, zero_point))
    inverse = as_tensor(scale).float().reciprocal()
    return (((x * inverse).round() + zero_point).clamp(low, high) - zero_point) * scale


@alias(
    aten.fake_quantize_per_tensor_affine_cachemask, aten.fake_quantize_per_channel_affine_cachemask
)
def fake_quantize_with_mask(x: Tensor, scale: Any, zero_point: Any, *rest: int) -> list[Tensor]:
    """The form in a decomposed program. The mask says where nothing was clamped."""
    clamped = fake_quantize(x, scale, zero_point, *rest)
    wider = fake_quantize(x, scale, zero_point, *rest[:-2], rest[-2] - 1, rest[-1] + 1)
    return [clamped, clamped == wider]
