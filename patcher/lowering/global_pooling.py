"""The pass that keeps global pooling over one axis away from layers that need that axis.

ncnn's global pooling gives a plain vector. pnnx restores the axes after 2-d and 3-d pooling only.
"""

import torch
from torch.fx import Node

from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import is_one, same_sizes
from patcher.lowering.native import NATIVE, Kind

aten = torch.ops.aten


def average_where_axis_matters(program: Program) -> Program:
    for node in program.graph.nodes:
        is_global = node.target is aten.adaptive_avg_pool1d.default and _is_vector(node)
        if is_global and not _is_read_as_vector(node):
            node.target, node.args = aten.mean.dim, (node.args[0], [2], True)
    return program


def _is_vector(node: Node) -> bool:
    return is_one(type_of(node).shape[-1])


def _is_read_as_vector(node: Node) -> bool:
    def copes(reader: Node) -> bool:
        kind = NATIVE[reader.target].kind if reader.target in NATIVE else None
        if kind is Kind.POINTWISE:
            return _is_read_as_vector(reader)
        if kind is Kind.BINARY:  # ncnn spreads a vector over the rows of a matrix
            shapes = [type_of(x).shape for x in reader.all_input_nodes]
            return not _is_vector(reader) and same_sizes(shapes[0][:-1], shapes[-1][:-1])
        return kind is Kind.RESHAPE or reader.op == "output"

    return all(map(copes, node.users))
