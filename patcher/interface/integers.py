"""Finds integers that are too large for float32, which is all that ncnn has to hold them in."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import values_of
from patcher.graph.ir import Program, origin_of, type_of
from patcher.graph.types import TensorType
from patcher.report.findings import Finding


def integer_findings(
    program: Program, inputs: Sequence[Tensor], names: Sequence[str]
) -> list[Finding]:
    """Reports the first such value on each path: what follows from it is no news."""
    wanted = {node for node in program.live_nodes() if _is_wide_integer(node)}
    labels = {node: f"input {name}" for node, name in zip(program.inputs, names, strict=True)}
    findings: list[Finding] = []
    spoilt: set[Node] = set()
    for node, value in values_of(program, inputs, wanted):
        inexact = value[value.float().double() != value.double()]
        if spoilt.intersection(node.all_input_nodes):
            spoilt.add(node)
        elif inexact.numel():
            spoilt.add(node)
            findings.append(
                Finding(
                    "large-integer",
                    f"{labels.get(node, 'a value')} holds {inexact[0]}, which float32 cannot",
                    origin=origin_of(node),
                    why="ncnn computes in float32, which is exact for integers up to 16,777,216",
                    next="keep the integers smaller, or compute this part outside the model",
                )
            )
    return findings


def _is_wide_integer(node: Node) -> bool:
    tensor_type = type_of(node)
    return isinstance(tensor_type, TensorType) and tensor_type.dtype in (torch.int32, torch.int64)
