"""Makes the graph that stands in for one node, from the same PyTorch code as the ncnn route."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from patcher.capture.dynamic import capture_all_sizes
from patcher.errors import ExportError, UsageError
from patcher.graph.recorder import Args, Kwargs
from patcher.interface.size_conditions import valid_sizes
from patcher.lowering.operators import Lowerer, unconverted
from patcher.lowering.rules import load_rules
from patcher.lowering.special_values import poles_handled
from patcher.onnx.scan import scan_dtype, scan_operands, splice, uses_softplus
from patcher.onnx.writer import to_onnx
from patcher.report.findings import Finding, Origin
from patcher.scans.selective import selective_scan
from patcher.sources.subject import Subject
from patcher.torch_private import OpOverload

aten = torch.ops.aten

Values = Mapping[Any, np.ndarray]  # by name, from one run


@dataclass(frozen=True)
class Part:
    graph: ir.Graph
    operands: list[ir.Value]
    longest: int | None = None  # the bound on a dynamic size


@dataclass(frozen=True)
class PartMaker:
    runs: Sequence[Values]  # two, if sizes vary
    opset: int
    scratch: Path

    def scan(self, node: ir.Node, method: str, chunk_size: int | None) -> Part:
        dtype = getattr(torch, scan_dtype(node).numpy().name)

        def scan(*operands: Any) -> Tensor:
            arguments: Any = *operands[:6], None, operands[6], uses_softplus(node)
            return selective_scan(*arguments, method=method, chunk_size=chunk_size).to(dtype)

        operands = scan_operands(node)
        try:
            scan(*(_tensor(value, self.runs[0]) for value in operands))
        except UsageError as error:
            origin = Origin(node.name or "", node.op_type)
            raise ExportError([Finding("unsupported-op", str(error), origin=origin)]) from error
        return self._part(scan, operands)

    def einsum(self, node: ir.Node) -> Part:
        equation = node.attributes.get_string("equation")
        return self._part(lambda *operands: torch.einsum(equation, *operands), node.inputs)

    def _part(self, function: Callable[..., Tensor], operands: Sequence[ir.Value | None]) -> Part:
        given = list(dict.fromkeys(value for value in operands if value is not None))
        fed = [value for value in given if constant_of(value) is None] or given
        fixed = {value: _tensor(value, self.runs[0]) for value in operands if value not in fed}

        def with_constants(*tensors: Tensor) -> Tensor:
            known: dict[Any, Any] = {**fixed, **dict(zip(fed, tensors, strict=True))}
            return function(*(known[value] for value in operands))

        examples = [tuple(_tensor(value, run) for value in fed) for run in self.runs]
        subject = Subject(with_constants, examples[0], more=examples[1:], keep_dtypes=True)
        load_rules()
        captured = capture_all_sizes(subject, ()).program
        with poles_handled():  # ONNX's own operators are right there
            program = _ForOnnx(captured, (), {}).run()
        if findings := unconverted(program):
            raise ExportError(findings)
        ranges = valid_sizes(captured, program, subject.examples).ranges.values()
        model = to_onnx(program, subject.examples[0], self.opset, self.scratch)
        return Part(model.graph, fed, min((most for _, most in ranges if most), default=None))


def fail_beyond(scan: ir.Node, longest: int) -> list[ir.Node]:
    """Makes the scan's result depend on an index that is out of range at a greater length."""
    text = f"""
        <ir_version: 8, opset_import: ["": 11]>
        check (u) => (same) {{
            sizes = Shape(u)
            last = Constant<value = int64 {{2}}>()
            length = Gather(sizes, last)
            limit = Constant<value = int64 {{{longest + 1}}}>()
            excess = Div(length, limit)
            only = Constant<value = int64[1] {{0}}>()
            scan_is_longer_than_{longest} = Gather(only, excess)
            checked = Add(sizes, scan_is_longer_than_{longest})
            same = Reshape(u, checked)
        }}
    """
    stand_in = ir.node("Identity", [scan.inputs[0]], name=f"{scan.name}/length")
    stand_in.outputs[0].name = f"{scan.outputs[0].name}/checked"
    scan.prepend(stand_in)
    scan.replace_input_with(0, stand_in.outputs[0])
    return splice(stand_in, ir.from_onnx_text(text).graph, stand_in.inputs)


def constant_of(value: ir.Value) -> Any:
    return ir.convenience.get_const_tensor(value)


def _tensor(value: ir.Value | None, run: Values) -> Any:
    if value is None:
        return None
    constant = constant_of(value)
    return torch.tensor(run[value.name] if constant is None else constant.numpy())


def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    return (x * torch.eye(x.shape[-1], dtype=x.dtype)).sum(-1)


class _ForOnnx(Lowerer):
    """Leaves out the rules that exist for ncnn's sake and need operators that NPUs lack."""

    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        if op.overloadpacket in (aten.softplus, aten.to):
            return self.builder.call(op, args, kwargs, types)
        if op is aten.diagonal.default:
            return self.apply(_diagonal, op, args, kwargs, types)
        return super().replace(op, args, kwargs, types)
