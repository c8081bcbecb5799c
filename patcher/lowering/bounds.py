"""Lower bounds that hold at every dynamic size. They settle tests such as `arange(n) >= 0`."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import constant_of, family_of
from patcher.lowering.operands import node_of
from patcher.lowering.own_operators import relabel

aten = torch.ops.aten

_COPY_VALUES = {aten.expand, aten.permute, aten.reshape, aten.slice, aten.upsample_nearest2d}


def lower_bound(x: Tensor) -> float:
    """Minus infinity where nothing is known."""
    return _lower_bound(node_of(x))


def _lower_bound(node: Node) -> float:
    shift = 0
    while (value := constant_of(node)) is None:
        family = family_of(node)
        if family is aten.cumsum:
            term = _lower_bound(node.all_input_nodes[0])
            return shift + term if term >= 0 else -math.inf
        if family in (aten.add, aten.sub) and isinstance(number := node.args[1], int):
            shift += number if family is aten.add else -number
        elif family not in _COPY_VALUES and node.target is not relabel:
            return -math.inf
        node = node.all_input_nodes[0]
    return shift + float(value.min()) if value.numel() else -math.inf
