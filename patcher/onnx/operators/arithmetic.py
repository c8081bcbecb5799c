"""Arithmetic on each element, and casts."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.onnx.operators.registry import reads, reads_each
from patcher.onnx.values import is_known, known, scalar_of, torch_dtype

NARROW = (torch.int8, torch.uint8, torch.int16)
_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg "
    "Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh"
)
_FLOAT8_ONLY = ("saturate", "round_mode")


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _operands(a: Tensor, b: Tensor) -> tuple[Any, Any]:
    if b.ndim <= a.ndim and not is_known(a):
        return a, scalar_of(b)
    return (scalar_of(a) if a.ndim <= b.ndim and not is_known(b) else a), b


def _wrapping(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def compute(a: Tensor, b: Tensor) -> Tensor:
        if a.dtype in NARROW:  # ncnn wraps only at a cast
            return function(a.int(), b.int()).to(a.dtype)
        return function(*_operands(a, b))

    return compute


reads_each({name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()})
reads_each({name: _wrapping(getattr(operator, name.lower())) for name in ("Add", "Sub", "Mul")})


@reads("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    divisor = scalar_of(b) if b.ndim <= a.ndim else b
    return torch.div(a, divisor, rounding_mode=None if a.is_floating_point() else "trunc")


@reads("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@reads("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    is_small = exponent.ndim <= base.ndim
    if base.is_floating_point():
        return base.pow(scalar_of(exponent) if is_small else exponent)
    if is_known(base, exponent):
        return base.double().pow(exponent).to(base.dtype)
    # ncnn's power is a little off, which must not cost a whole number.
    result = base.float().pow(exponent.float())
    return torch.where(exponent % 1 == 0, result.round() * (result.abs() > 0.75), result).to(
        base.dtype
    )


@reads("Max")
def maximum(*operands: Tensor) -> Tensor:
    return reduce(torch.maximum, operands)


@reads("Min")
def minimum(*operands: Tensor) -> Tensor:
    return reduce(torch.minimum, operands)


@reads("Sum")
def total(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands)


@reads("Mean")
def mean(*operands: Tensor) -> Tensor:
    return total(*operands) / len(operands)


@reads("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    low, high = scalar_of(min), scalar_of(max)
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        x = x if low is None else x.clamp(min=low)
        return x if high is None else x.clamp(max=high)
    return x if low is None and high is None else x.clamp(low, high)


@reads("Cast", no_effect=_FLOAT8_ONLY, limits="no strings, and no floats of 8 bits or fewer")
def cast(x: Tensor, *, to: int) -> Tensor:
    dtype, kind = torch_dtype(to), ir.DataType(to)
    if kind.is_floating_point() and kind.bitwidth <= 8:
        raise Unsupported(f"its attribute to={kind.name} is not supported")
    if kind.is_integer() and kind.bitwidth < min(torch.iinfo(dtype).bits, 32):
        return ((x.long() - int(kind.min)) % 2**kind.bitwidth + int(kind.min)).to(dtype)
    return x.to(dtype)


@reads("CastLike", no_effect=_FLOAT8_ONLY)
def cast_like(x: Tensor, like: Tensor) -> Tensor:
    return known(x.to(like.dtype)) if is_known(x) else x.to(like.dtype)


@reads("BitCast", limits="between integers")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if is_known(x):
        return x.view(getattr(torch, ir.DataType(to).numpy().name)).to(torch_dtype(to))
    if x.is_floating_point() or ir.DataType(to).is_floating_point():
        raise Unsupported("ncnn cannot read the bits of a float")
    return cast(x, to=to)
