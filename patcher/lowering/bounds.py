"""Bounds on values, which hold for every input and at every dynamic size.

They settle tests such as `arange(n) >= 0`, and spare most divisions the form that handles zero.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.intervals import ANYTHING, ARITHMETIC, Interval
from patcher.graph.ir import constant_of, family_of, leaves, type_of
from patcher.graph.marks import landmark
from patcher.lowering.operands import node_of
from patcher.lowering.own_operators import relabel

aten = torch.ops.aten

SMALLEST = 1.2e-38  # the least normal float32; ncnn's log of anything less is wrong
_DEEPEST = 24
_NOT_NEGATIVE: Interval = 0, math.inf
# Each result lies between the least and the largest of the first operand's values.
_WITHIN = {
    aten.amax, aten.amin, aten.cat, aten.expand, aten.flip, aten.mean, aten.permute, aten.repeat,
    aten.reshape, aten.slice, aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.max_pool1d,
    aten.max_pool2d, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d,
}  # fmt: skip
_PRODUCTS = {aten.linear, aten.matmul, aten.conv1d, aten.conv2d, aten.avg_pool1d, aten.avg_pool2d}


def _rising(function: Callable[[float], float], least: float) -> Callable[[Interval], Interval]:
    return lambda x: (function(x[0]) if x[0] >= least else -math.inf, math.inf)


def _elu(x: Interval, alpha: Interval = (1, 1)) -> Interval:
    return min(x[0], -alpha[0]) if x[0] < 0 else 0, math.inf


def _hardtanh(x: Interval, low: Interval = (-1, -1), high: Interval = (1, 1)) -> Interval:
    return low[0], high[1]


_FORMULAS: dict[Any, Callable[..., Interval]] = {
    **{family: rule for family, rule in ARITHMETIC.items() if family is not aten.remainder},
    aten.abs: lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    aten.square: lambda x: (min(max(x[0], -x[1], 0), 1e19) ** 2, math.inf),
    aten.sqrt: lambda x: (math.sqrt(max(x[0], 0)), math.inf),
    aten.exp: lambda x: (math.exp(min(x[0], 80)), math.inf),
    aten.log: _rising(math.log, SMALLEST),
    aten.log1p: _rising(math.log1p, 0),
    aten.elu: _elu,
    aten.hardtanh: _hardtanh,
    aten.rsqrt: lambda x: _NOT_NEGATIVE,
    aten.reciprocal: lambda x: _NOT_NEGATIVE if x[0] >= 0 else ANYTHING,
}


def lower_bound(x: Tensor) -> float:
    """Minus infinity where nothing is known."""
    return bounds_of(node_of(x))[0]


def may_be_zero(node: Node) -> bool:
    if (value := constant_of(node)) is not None:
        return not value.all()
    low, high = bounds_of(node)
    return low < SMALLEST and high > -SMALLEST


def bounds_of(node: Node) -> Interval:
    @cache
    def of_node(node: Node, depth: int) -> Interval:
        if (value := constant_of(node)) is not None:
            is_plain = value.numel() and not value.is_complex()
            return (float(value.min()), float(value.max())) if is_plain else ANYTHING
        low, high = _of_call(node, lambda x: of(x, depth - 1)) if depth else ANYTHING
        if getattr(type_of(node), "dtype", None) == torch.bool:
            return max(low, 0), min(high, 1)
        return ANYTHING if math.isnan(low) or math.isnan(high) else (low, high)

    def of(operand: Any, depth: int) -> Interval:
        if isinstance(operand, Node):
            return of_node(operand, depth)
        return (operand, operand) if isinstance(operand, int | float) else ANYTHING

    return of(node, _DEEPEST)


def _of_call(node: Node, of: Callable[[Any], Interval]) -> Interval:
    family, args = family_of(node), node.args
    if family in _WITHIN or node.target in (relabel, landmark):
        lows, highs = zip(*map(of, leaves(args[0])), strict=True)
        return min(lows), max(highs)
    if family in (aten.sum, aten.cumsum):
        return (low, math.inf) if (low := of(args[0])[0]) >= 0 else ANYTHING
    if family is aten.mul and args[0] is args[1]:
        return _FORMULAS[aten.square](of(args[0]))
    if family in _PRODUCTS:
        operands = reversed(node.all_input_nodes)  # weights first, as they mostly settle it
        return _NOT_NEGATIVE if all(of(x)[0] >= 0 for x in operands) else ANYTHING
    if family is aten.mul and min(of(args[0])[0], of(args[1])[0]) >= 0:  # 0 times infinity too
        return of(args[0])[0] * of(args[1])[0], math.inf
    formula = None if node.kwargs else _FORMULAS.get(family)
    return formula(*map(of, args)) if formula else ANYTHING
