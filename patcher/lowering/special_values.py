"""Infinity and NaN: making them at run time, and knowing where they can turn up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import constant_of, family_of, type_of
from patcher.lowering.bounds import SMALLEST, bounds_of, may_be_zero
from patcher.lowering.operands import is_constant, node_of, upstream

aten = torch.ops.aten

HUGE = 3e38  # near the largest float32, with room for pnnx's rounding to 7 digits

_MAKE_NAN = {
    aten.acos, aten.acosh, aten.asin, aten.atanh, aten.div, aten.log, aten.log10, aten.log1p,
    aten.reciprocal, aten.rsqrt, aten.softmax, aten.sqrt,
}  # fmt: skip
# The loader refuses a NaN that would reach one of these from an input.
_TAKEN_AS_FINITE = {
    aten.conv1d, aten.conv2d, aten.conv3d, aten.embedding, aten.layer_norm, aten.linear,
    aten.matmul, aten.sign,
}  # fmt: skip
_DOMAINS = {aten.acos: -1, aten.asin: -1, aten.log: 0, aten.log10: 0, aten.sqrt: 0}  # from these on
_MINDS_POLES = ContextVar("minds_poles", default=True)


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
    return any(map(_makes_nan, upstream(x, _passes_nan))) or _follows_nan(node_of(x))


def _follows_nan(node: Node) -> bool:
    """Whether anything before it may leave its domain. Each node keeps its answer."""
    pending = [node]
    while pending:
        last = pending[-1]
        operands = last.all_input_nodes if _dtype(last).is_floating_point else []
        if unknown := [x for x in operands if "follows_nan" not in x.meta]:
            pending += unknown
            continue
        least = _DOMAINS.get(family_of(last))
        is_source = least is not None and bounds_of(operands[0])[0] < least
        pending.pop().meta["follows_nan"] = is_source or any(
            x.meta["follows_nan"] for x in operands
        )
    return node.meta["follows_nan"]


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


def may_meet_pole(x: Any, at: float = 0) -> bool:
    """Whether `x` may be the value at which a function of it is infinite. ncnn gives NaN there."""
    if not _MINDS_POLES.get():
        return False
    if not isinstance(x, Tensor):
        return isinstance(x, int | float) and x == at
    return bounds_of(node_of(x))[0] < at + SMALLEST if at else may_be_zero(node_of(x))


def is_unsafe_divisor(x: Any) -> bool:
    """ncnn's quotient is NaN for an infinite divisor too."""
    is_computed = isinstance(x, Tensor) and _MINDS_POLES.get()
    is_root = is_computed and family_of(node_of(x)) is aten.sqrt  # as in a norm
    return may_meet_pole(x) or (is_computed and not is_root and holds_infinity(x))


@contextmanager
def poles_handled() -> Iterator[None]:
    """Calls in the block go to ncnn as they are."""
    token = _MINDS_POLES.set(False)
    try:
        yield
    finally:
        _MINDS_POLES.reset(token)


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
