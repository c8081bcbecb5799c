"""The pass that makes every value float32, the one dtype that ncnn computes with.

Bools are 0 and 1 and integers are whole numbers. The exception is an integer input that only
embeddings read: ncnn's Embed takes raw int32 bits, which no layer can produce.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import Program, constant_of, map_leaves, type_of
from patcher.graph.types import TensorType
from patcher.lowering.native import Kind
from patcher.lowering.operands import node_of
from patcher.lowering.operators import Handlers
from patcher.lowering.own_operators import relabel
from patcher.lowering.rules.gather import take_along

aten = torch.ops.aten

_MOVE_BITS = (relabel, aten.reshape.default, aten.slice.Tensor, aten.permute.default)


def make_float(program: Program, rewrite: Callable[[Program, Handlers], Program]) -> Program:
    id_inputs = {node.name for node in program.inputs if _only_embedded(node)}

    def embedding(op: Any, table: Tensor, ids: Tensor) -> Any:
        if _source(node_of(ids)).name in id_inputs:
            return NotImplemented
        return take_along(table, 0, ids)

    lookups = program.graph.find_nodes(op="call_function", target=aten.embedding.default)
    if any(_source(x.all_input_nodes[1]).name not in id_inputs for x in lookups):
        program = rewrite(program, {Kind.EMBEDDING: embedding})
    for node in program.live_nodes():
        if node.target is relabel:
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif _source(node).name not in id_inputs:
            node.meta["type"] = map_leaves(TensorType, _as_float, type_of(node))
        if (value := constant_of(node)) is not None:
            node.meta["constant"] = value.float()
    return program


def _as_float(tensor_type: TensorType) -> TensorType:
    return replace(tensor_type, dtype=torch.float32)


def _source(node: Node) -> Node:
    while node.target in _MOVE_BITS:
        node = node.all_input_nodes[0]
    return node


def _only_embedded(node: Node) -> bool:
    return (
        type_of(node).dtype in (torch.int64, torch.int32)
        and bool(node.users)
        and all(
            user.target is aten.embedding.default
            or (user.target in _MOVE_BITS and _only_embedded(user))
            for user in node.users
        )
    )
