"""Keeps a norm right where its values are nearly all the same, as on a blank page.

ncnn adds the values up one by one, so its mean of many is off in several places. With no spread to
divide by, the norm magnifies that to about 1. Taking the first value from all of them changes no
norm, and leaves a flat input exactly zero.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import constant_of, family_of, leaves, type_of
from patcher.graph.sizes import is_one, same_sizes
from patcher.lowering.native import NATIVE, Kind
from patcher.lowering.operands import is_float, made_by, node_of

aten = torch.ops.aten

# The axis along which each result has weights of its own.
_LEARNED_AXES = {
    **dict.fromkeys((aten.linear, aten.embedding, aten.matmul), -1),
    **dict.fromkeys((aten.conv1d, aten.conv2d, aten.conv3d), 1),
    **dict.fromkeys((aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d), 1),
}


def steady_norm(op: Any, x: Tensor, *args: Any) -> Any:
    if op is aten.layer_norm.default and _may_be_flat(x, [x.ndim - 1]):
        return op(_shifted(x, [x.ndim - 1]), *args)
    if op is not aten.group_norm.default:
        return NotImplemented
    rest = list(range(2, x.ndim))
    if args[0] == x.shape[1]:
        return op(_shifted(x, rest), *args) if _may_be_flat(x, rest) else NotImplemented
    if not _may_be_flat(x, [1, *rest]):
        return NotImplemented
    return op(_shifted(x.reshape(x.shape[0], args[0], -1), [2]).reshape(x.shape), *args)


def steady_centring(op: Any, x: Tensor, other: Any) -> Any:
    """For `x - x.mean()`, with which a norm that is written by hand starts."""
    mean = op is aten.sub.Tensor and is_float(x) and made_by(other, aten.mean.dim)
    if not (mean and node_of(mean[0]) is node_of(x) and _may_be_flat(x, mean[1])):
        return NotImplemented
    shifted = _shifted(x, mean[1])
    return shifted - shifted.mean(mean[1], keepdim=True)


def _shifted(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x - x[tuple(slice(1 if dim in dims else None) for dim in range(x.ndim))]


def _may_be_flat(x: Tensor, dims: Sequence[int]) -> bool:
    """Not if learned weights tell the values apart, as they do a transformer's features."""
    pending = [(node_of(x), dim) for dim in dims if not is_one(x.shape[dim])]
    seen = set(pending)
    for node, axis in pending:
        if _differs_along(node, axis) or _is_shifted(node):
            return False
        pending += (found := [each for each in _sources(node, axis) if each not in seen])
        seen.update(found)
    return bool(pending)


def _differs_along(node: Node, axis: int) -> bool:
    if (value := constant_of(node)) is not None:
        return bool((value != value.narrow(axis, 0, 1)).any())
    learned = _LEARNED_AXES.get(family_of(node))
    return learned is not None and axis == learned % len(type_of(node).shape)


def _is_shifted(node: Node) -> bool:
    if node.target is not aten.sub.Tensor or not isinstance(first := node.args[1], Node):
        return False
    while first.target is aten.slice.Tensor and first is not node.args[0]:
        first = first.all_input_nodes[0]
    return first is node.args[0]


def _sources(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """The operands whose values along one of their axes make those along this one."""
    if node.target not in NATIVE or not hasattr(type_of(node), "shape"):
        return
    kind, shape = NATIVE[node.target].kind, type_of(node).shape
    operands = node.all_input_nodes if kind is Kind.BINARY else list(leaves(node.args[0]))
    for operand in operands:
        own = type_of(operand).shape
        if kind is Kind.PERMUTE:
            axes: list[int] = [node.args[1][axis]]  # type: ignore[index, list-item]
        elif kind is Kind.RESHAPE:
            inner = [math.prod(shape[axis + 1 :])]
            axes = [n for n in range(len(own)) if same_sizes([math.prod(own[n + 1 :])], inner)]
        else:
            axes = [] if family_of(node) in _LEARNED_AXES else [axis - len(shape) + len(own)]
        yield from ((operand, n) for n in axes if n >= 0 and not is_one(own[n]))
