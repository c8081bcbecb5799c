"""Writes a patched model as ONNX, and proves it in onnxruntime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from patcher.errors import ExportError, summarize
from patcher.graph.ir import Program
from patcher.graph.recorder import Args, Kwargs
from patcher.lowering.loops.recurrences import replace_recurrences
from patcher.lowering.operators import Lowerer
from patcher.onnx.runner import run_onnx, save_onnx
from patcher.onnx.writer import to_onnx
from patcher.report.findings import Finding
from patcher.report.summary import TargetResult
from patcher.sources.subject import Subject
from patcher.torch_private import OpOverload
from patcher.verify.test_set import TestSet

_OPSET = 17
_BY_RULE = {torch.ops.aten.einsum, torch.ops.aten.scaled_dot_product_attention}


@dataclass(frozen=True)
class OnnxFile:
    model: ir.Model
    paths: list[Path]  # the file, and its external data if it has any

    def fed(self, subject: Subject, tests: TestSet) -> list[list[np.ndarray]]:
        """Of each trial's inputs, those that the file takes: an exporter drops unused ones."""
        names = [str(value.name) for value in self.model.graph.inputs]
        used = [subject.names.index(n) if n in subject.names else i for i, n in enumerate(names)]
        return [[trial.arrays[i] for i in used] for trial in tests.trials]


def write_onnx(
    subject: Subject,
    captured: Program,
    lowered: Program,
    tests: TestSet,
    tolerance: float,
    path: Path,
) -> tuple[OnnxFile, TargetResult]:
    """Of the forms of the graph, the first that is proved is kept."""
    names, finding = (subject.names, unique_names(tests.names, subject.names)), None
    for program in _forms(subject, captured, lowered):
        try:
            model = to_onnx(program, subject.examples[0], _OPSET, path.parent, names)
            file = OnnxFile(model, save_onnx(model, path))
            results = run_onnx(path, file.fed(subject, tests))
        except ExportError as error:
            finding = error.findings[0]
            continue
        except Exception as error:
            finding = Finding(
                "onnx-failed", "PyTorch cannot write the model as ONNX", why=summarize(error)
            )
            continue
        verdict = tests.verdict(results, tolerance)
        if not verdict.failures:
            return file, TargetResult("onnx", "run in onnxruntime", f"error {verdict.worst:.2g}")
        finding = Finding("mismatch", f"in onnxruntime, {verdict.failures[0][1]}")
    assert finding
    raise ExportError([finding])


def unique_names(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    return [f"output.{name}" if name in inputs else name for name in outputs]


def _forms(subject: Subject, captured: Program, lowered: Program) -> Iterator[Program]:
    """ONNX has most of what ncnn lacks, so the graph is first tried with few rules applied."""
    if not subject.dynamic_axes:
        yield _FewRules(replace_recurrences(captured)[0], (), {}).run()
    yield lowered


class _FewRules(Lowerer):
    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        is_alias = op.is_view or "scatter" in op.__name__ or "copy" in op.__name__
        if op.namespace != "aten" or op.overloadpacket in _BY_RULE or is_alias or self.replacing:
            return super().replace(op, args, kwargs, types)
        return self.builder.call(op, args, kwargs, types)
