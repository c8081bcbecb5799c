"""Comparisons, logic and bits."""

import torch
from torch import Tensor

from patcher.onnx.operators.registry import choose, reads, reads_each
from patcher.onnx.values import is_known

_EXACT_BITS = 25  # a sign, and what float32 holds exactly

reads_each(
    {
        "And": lambda a, b: a.logical_and(b),
        "Or": lambda a, b: a.logical_or(b),
        "Xor": lambda a, b: a.logical_xor(b),
        "Not": lambda x: x.logical_not(),
        "Equal": lambda a, b: a == b,
        "Less": lambda a, b: a < b,
        "LessOrEqual": lambda a, b: a <= b,
        "Greater": lambda a, b: a > b,
        "GreaterOrEqual": lambda a, b: a >= b,
        "IsNaN": lambda x: x.isnan(),
        "Where": lambda condition, a, b: torch.where(condition, a, b),
    }
)


@reads("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    if detect_negative or detect_positive:
        return x.isinf() & (x > 0 if detect_positive else x < 0)
    return torch.zeros_like(x, dtype=torch.bool)


@reads("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@reads("BitwiseAnd")
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    """ncnn has only floats, so each bit gets a place along a new axis."""
    if is_known(a, b):
        return a & b
    worth = 2.0 ** torch.arange(min(torch.iinfo(a.dtype).bits, _EXACT_BITS))

    def bits(x: Tensor) -> Tensor:
        shifted = (x.float()[..., None] * (1 / worth)).floor()
        return shifted - (shifted * 0.5).floor() * 2

    signed = torch.cat([worth[:-1], -worth[-1:]]) if a.dtype.is_signed else worth
    return (bits(a) * bits(b) * signed).sum(-1).to(a.dtype)


@reads("BitwiseOr")
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a - bitwise_and(a, b) + b


@reads("BitwiseXor")
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    both = bitwise_and(a, b)
    return (a - both) + (b - both)


@reads("BitShift")
def bit_shift(x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    sign = choose("direction", direction, {"LEFT": 1, "RIGHT": -1})
    width = torch.iinfo(x.dtype).bits
    places = torch.where((places < 0) | (places > width), width, places).long()
    if is_known(x):
        return (x << places if sign > 0 else x >> places).to(x.dtype)
    factors = 2.0 ** (sign * torch.arange(width + 1))
    if sign > 0:
        factors[width] = 0
    return (x.float() * factors[places]).floor().long().to(x.dtype)
