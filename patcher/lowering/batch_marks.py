"""The pass that tells pnnx where the batch axis is, wherever its guess could go wrong.

pnnx knows the batch axis of a few operators, such as convolutions, and spreads it from there
through the graph. A mark is an identity that is written as one of them.
"""

import operator

import torch
from torch.fx import Node

from patcher.graph.builder import GraphBuilder
from patcher.graph.ir import Program, constant_of, origin_of, type_of
from patcher.graph.marks import landmark
from patcher.graph.sizes import is_one
from patcher.lowering.native import NATIVE, Kind
from patcher.lowering.own_operators import mark_batch_axis
from patcher.lowering.ranks import MOST_AXES, size_cost

aten = torch.ops.aten

ROTATED_AXES = 3  # RotaryEmbed takes heads, rows and columns


def mark_batch_axes(program: Program) -> Program:
    # A reshape that moves a real batch axis behind an added one would carry the guess along.
    for node in list(program.graph.nodes):
        if _is_crossing(node):
            source = node.all_input_nodes[0]
            added, real = (node, source) if _is_unit(node) else (source, node)
            if (
                _is_unit(added)
                and _is_markable(added)
                and not _is_known(added)
                and _may_be_batched(real)
            ):
                _mark(added)
    for region in _regions(program):
        if any(map(_needs_batch_axis, region)) and not any(map(_is_known, region)):
            _mark(min(filter(_is_markable, region), key=lambda n: size_cost(type_of(n).shape)))
    return program


def _is_tensor(node: Node) -> bool:
    return node.op != "output" and not isinstance(type_of(node), list | tuple)


def _is_markable(node: Node) -> bool:
    """Pooling would spoil int32 ids, and takes a real batch only with two more axes."""
    is_float = _is_tensor(node) and type_of(node).dtype == torch.float32
    return is_float and (_is_unit(node) or len(type_of(node).shape) > 2)


def _is_unit(node: Node) -> bool:
    shape = type_of(node).shape
    return len(shape) > 1 and is_one(shape[0])


def _is_crossing(node: Node) -> bool:
    is_reshape = node.target is aten.reshape.default
    return is_reshape and not (_is_unit(node) and _is_unit(node.all_input_nodes[0]))


def _may_be_batched(node: Node) -> bool:
    """False for an input or output that only reshapes touch."""
    calls = [n for n in (node, *node.users) if n.op == "call_function"]
    return len(type_of(node).shape) > MOST_AXES or any(
        call.target is not aten.reshape.default for call in calls
    )


def _tells_batch_axis(node: Node) -> bool:
    if node.target in (operator.getitem, mark_batch_axis):
        return True
    kind = NATIVE[node.target].kind if node.target in NATIVE else None
    is_norm = kind is Kind.ROWS and node.target not in (aten.linear.default, landmark)
    return is_norm or kind in (Kind.BATCHED, Kind.EMBEDDING)


def _is_known(node: Node) -> bool:
    return _tells_batch_axis(node) or any(map(_tells_batch_axis, node.users))


def is_rotation(node: Node) -> bool:
    """Whether it is `cat([-b, a]) * sines`, around which pnnx makes a RotaryEmbed."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return False
    turned = node.all_input_nodes[0]
    parts = turned.all_input_nodes
    return turned.target is aten.cat.default and parts[0].target is aten.neg.default


def _needs_batch_axis(node: Node) -> bool:
    most = ROTATED_AXES if is_rotation(node) else MOST_AXES
    return _is_tensor(node) and len(type_of(node).shape) > most


def _regions(program: Program) -> list[list[Node]]:
    """The sets of tensors that share one guess."""
    nodes = [n for n in program.graph.nodes if n.op != "output" and constant_of(n) is None]
    leader = {node: node for node in nodes}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in nodes:
        for source in () if _is_crossing(node) else node.all_input_nodes:
            if source in leader:
                leader[find(source)] = find(node)
    regions: dict[Node, list[Node]] = {}
    for node in nodes:
        regions.setdefault(find(node), []).append(node)
    return list(regions.values())


def _mark(node: Node) -> None:
    builder = GraphBuilder(lambda: origin_of(node), node.graph)
    with node.graph.inserting_before(node.next):
        mark = builder.call(mark_batch_axis, (node,), {}, type_of(node))
    node.replace_all_uses_with(mark, lambda user: user is not mark)
