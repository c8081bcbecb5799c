"""Finds, with no GPU, the values of a graph that fp16 cannot hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import values_of
from patcher.graph.ir import Program, constant_of, family_of, map_leaves, origin_of
from patcher.net.limits import LARGEST, scale_of, value_problem
from patcher.report.findings import Finding, merge_repeats

aten = torch.ops.aten

_PRODUCTS = {
    aten.addmm, aten.bmm, aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d,
    aten.conv_transpose2d, aten.conv_transpose3d, aten.convolution, aten.linear, aten.matmul,
    aten.mm, aten._convolution,
}  # fmt: skip
_SQUARE_SUMS = {aten.layer_norm, aten.rms_norm}


@dataclass(frozen=True)
class Risk:
    node: Node
    kind: str  # weight, activation or accumulation
    problem: str

    def finding(self, advice: str) -> Finding:
        message = f"{'a' if self.kind == 'weight' else 'an'} {self.kind} {self.problem}"
        why = "worked out from the values in fp32, not run on a device"
        return Finding("fp16", message, "warning", origin_of(self.node), why, advice)


def weight_risks(program: Program) -> list[Risk]:
    """Of the weights that can be stored as fp16."""
    layers = _PRODUCTS | {aten.embedding, torch.ops.pnnx_patcher.recurrent}
    return [
        Risk(node, "weight", problem)
        for node in program.live_nodes()
        if family_of(node) in layers
        for weight in map(constant_of, node.all_input_nodes)
        if weight is not None and weight.ndim > 1
        if (problem := value_problem(weight.float().numpy()))
    ]


def half_risks(program: Program, inputs: Sequence[Tensor]) -> list[Risk]:
    """Only the first activation on each path: what follows from it is no news."""
    risks, spoilt = weight_risks(program), set[Node]()
    for node, operands, value in _calls(program, inputs):
        if not isinstance(value, Tensor) or value.is_complex() or value.dtype == torch.bool:
            continue
        if problem := value_problem(value.float().numpy()):
            if spoilt.isdisjoint(node.all_input_nodes):
                risks.append(Risk(node, "activation", problem))
            spoilt.add(node)
        elif (bound := _partial_sums(node, operands, value)) > LARGEST:
            problem = f"may reach {bound:.3g} on the way, and fp16 ends at {LARGEST:.0f}"
            if spoilt.isdisjoint(node.all_input_nodes):
                risks.append(Risk(node, "accumulation", problem))
    return risks


def risk_findings(risks: Sequence[Risk], advice: str) -> list[Finding]:
    return merge_repeats(risk.finding(advice) for risk in risks)


def _calls(program: Program, inputs: Sequence[Tensor]) -> Iterator[tuple[Node, Any, Any]]:
    """Each node that depends on an input, with its arguments and its value."""
    fed = program.cast_inputs(inputs)
    values: dict[Node, Any] = {}
    nodes = program.live_nodes()
    last_reader = {source: node for node in nodes for source in node.all_input_nodes}
    for node, value in values_of(program, fed, set(nodes)):
        values[node] = value
        if constant_of(node) is None:
            yield node, map_leaves(Node, values.get, node.args), value
        for source in (source for source in node.all_input_nodes if last_reader[source] is node):
            del values[source]


def _partial_sums(node: Node, operands: Any, value: Tensor) -> float:
    """The largest that a running sum can get, in whatever order it is taken."""
    family, op = family_of(node), node.target
    if family in _PRODUCTS and callable(op):
        total = op(*map_leaves(Tensor, torch.abs, operands), **node.kwargs)
        return scale_of(((total + value.abs()) / 2).numpy())  # the terms of one sign alone
    if family in (aten.sum, aten.mean) and operands[0].is_floating_point() and callable(op):
        count = operands[0].numel() / value.numel() if family is aten.mean else 1
        total = op(operands[0].abs(), *operands[1:], **node.kwargs)
        return scale_of(((total + value.abs()) / 2).numpy()) * count
    if family in _SQUARE_SUMS:
        rows = operands[0].reshape(-1, math.prod(operands[1]))
        centred = rows - rows.mean(-1, keepdim=True) * (family is aten.layer_norm)
        return scale_of(centred.square().sum(-1).numpy())
    return 0
