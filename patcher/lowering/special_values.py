"""Infinity and NaN: making them at run time, and knowing where they can turn up."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import constant_of, family_of, type_of
from patcher.lowering.operands import is_constant, upstream
from patcher.lowering.own_operators import relabel

aten = torch.ops.aten

HUGE = 3e38  # near the largest float32, with room for pnnx's rounding to 7 digits

_MAKE_NAN = {
    aten.acos, aten.acosh, aten.asin, aten.atanh, aten.div, aten.log, aten.log10, aten.log1p,
    aten.reciprocal, aten.rsqrt, aten.softmax, aten.sqrt,
}  # fmt: skip
# A NaN in a dense layer spoils everything after it, so models keep theirs free of it.
_TAKEN_AS_FINITE = {
    aten.conv1d, aten.conv2d, aten.conv3d, aten.embedding, aten.layer_norm, aten.linear,
    aten.matmul, aten.sign,
}  # fmt: skip


_KEEP_ZEROS = {aten.expand, aten.mul, aten.permute, aten.reshape, aten.slice, aten.sum}


def _dtype(node: Node) -> torch.dtype:
    return getattr(type_of(node), "dtype", torch.float32)


def _passes_nan(node: Node) -> bool:
    return family_of(node) not in _TAKEN_AS_FINITE and _dtype(node) != torch.bool


def _makes_nan(node: Node) -> bool:
    if (value := constant_of(node)) is not None:
        return bool(value.isnan().any())
    if node.op == "placeholder":
        return _dtype(node).is_floating_point
    return family_of(node) in _MAKE_NAN and not _is_scaling(node)


def may_be_nan(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return isinstance(x, float) and math.isnan(x)
    return any(map(_makes_nan, upstream(x, _passes_nan)))


def holds_infinity(x: Tensor) -> bool:
    """Whether the graph itself puts infinity into `x`, as a mask does."""

    def passes(node: Node) -> bool:
        return _passes_nan(node) and family_of(node) not in (aten.clamp, aten.exp, aten.softmax)

    def makes_infinity(node: Node) -> bool:
        value = constant_of(node)
        if value is None:  # to compare a dynamic size would make it a condition
            return any(type(number) is float and number == HUGE for number in node.args[1:])
        return bool(value.isinf().any())

    return any(map(makes_infinity, upstream(x, passes)))


def holds_zeros(x: Tensor) -> bool:
    """Whether exact zeros are to be expected in `x`, from a mask, a count or a ReLU."""

    def passes(node: Node) -> bool:
        return family_of(node) in _KEEP_ZEROS or node.target is relabel

    sources = upstream(x, passes)
    return any(family_of(n) is aten.relu or not _dtype(n).is_floating_point for n in sources)


def _is_scaling(node: Node) -> bool:
    divisor = node.args[1] if node.target is aten.div.Tensor else 0
    return isinstance(divisor, int | float) and divisor != 0


def blown_up(x: Tensor) -> Tensor:
    """Infinity with the sign of `x`, which must be at least 1e-30 in size."""
    return x * HUGE * HUGE


def runtime_zero(source: Tensor) -> Tensor:
    """A 0-d zero that pnnx cannot fold, whatever `source` holds."""
    corner = source[(0,) * source.ndim]
    return corner.float().sign() * 0


def at_runtime(value: Tensor, source: Tensor) -> Tensor:
    """`value`, if it is a constant, as something that pnnx takes for computed."""
    if not is_constant(value):
        return value
    zero = runtime_zero(source).reshape([1] * value.ndim)
    if value.numel() > 1 or value.isfinite():
        return value + zero
    return blown_up(zero + 1) * (zero if value.isnan() else value.sign())
