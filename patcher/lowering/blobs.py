"""The pass that makes each output a blob that ncnn can hand out, and the limits on blobs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.fx import Node

from patcher.graph.builder import GraphBuilder
from patcher.graph.ir import Program, origin_of, type_of
from patcher.graph.sizes import is_empty
from patcher.graph.types import TensorType
from patcher.lowering.operands import without_ones
from patcher.lowering.own_operators import relabel
from patcher.lowering.ranks import MOST_AXES
from patcher.report.findings import Finding

aten = torch.ops.aten

MOST_BLOB_AXES = MOST_AXES + 1  # the batch axis


def blob_findings(program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> list[Finding]:
    blobs = [("input", *pair) for pair in zip(inputs, program.inputs, strict=True)]
    blobs += [("output", *pair) for pair in zip(outputs, program.outputs, strict=True)]
    return [
        Finding("unsupported-blob", f"{role} {name} {problem}", origin=origin_of(node), next=advice)
        for role, name, node in blobs
        for problem, advice in _problems(type_of(node), role)
    ]


def _problems(tensor_type: TensorType, role: str) -> Iterator[tuple[str, str]]:
    shape = tensor_type.shape
    if tensor_type.dtype.is_complex:
        yield "is complex", "pass the real and imaginary parts, as torch.view_as_real gives them"
    if len(shape if role == "input" else without_ones(shape)) > MOST_BLOB_AXES:
        yield f"has {len(shape)} axes, and an ncnn blob has at most 5", "merge some with reshape"
    if is_empty(shape):
        yield "is empty, and ncnn has no empty blobs", "leave it out"


def shape_outputs(program: Program) -> Program:
    """Gives each output from 1 to 5 axes."""
    return _replace_outputs(program, _with_blob_rank)


def separate_outputs(program: Program) -> Program:
    """Gives each output a layer of its own: one blob cannot have two names."""
    latest = {node: node for node in program.graph.nodes if node.op in ("placeholder", "get_attr")}

    def separate(builder: GraphBuilder, node: Node) -> Node:
        copy, source = node, latest.get(node, node if _is_a_scalar_input(node) else None)
        if source:  # pnnx removes a clone, but not this
            copy = builder.call(aten.maximum.default, (source, source), {}, type_of(node))
        latest[node] = copy
        return copy

    return _replace_outputs(program, separate)


def _is_a_scalar_input(node: Node) -> bool:
    """Its blob has one axis, so pnnx drops a reshape to that."""
    is_one_value = node.op == "call_function" and type_of(node).shape == (1,)
    while is_one_value and node.target in (aten.reshape.default, aten.expand.default, relabel):
        node = node.all_input_nodes[0]
    return is_one_value and node.op == "placeholder"


def _with_blob_rank(builder: GraphBuilder, node: Node) -> Node:
    old = type_of(node)
    if 1 <= len(old.shape) <= MOST_BLOB_AXES:
        return node
    new = TensorType(tuple(without_ones(old.shape)) or (1,), old.dtype)
    return builder.call(aten.reshape.default, (node, list(new.shape)), {}, new)


def _replace_outputs(program: Program, change: Callable[[GraphBuilder, Node], Node]) -> Program:
    output, changed = program.graph.output_node(), []
    with program.graph.inserting_before(output):
        for node in program.outputs:
            changed.append(change(GraphBuilder(partial(origin_of, node), program.graph), node))
    output.args = (changed,)
    return program
