"""Writes a patched model as ONNX, and proves it in onnxruntime."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from patcher.errors import ExportError, summarize
from patcher.graph.ir import Program
from patcher.graph.recorder import Args, Kwargs
from patcher.lowering.loops.recurrences import replace_recurrences
from patcher.lowering.operators import Lowerer
from patcher.options import Options
from patcher.pipeline import Prepared
from patcher.report.findings import Finding
from patcher.report.summary import TargetResult
from patcher.toolchain.onnx_runner import run_onnx, save_onnx
from patcher.toolchain.onnx_writer import to_onnx
from patcher.torch_private import OpOverload

_OPSET = 17
_BY_RULE = {torch.ops.aten.einsum, torch.ops.aten.scaled_dot_product_attention}


def write_onnx(prepared: Prepared, options: Options, path: Path) -> tuple[ir.Model, list[Path]]:
    """The model, and its files. Of the forms of the graph, the first that is proved is kept."""
    judge, subject = prepared.judge, prepared.subject
    names, finding = (subject.names, unique_names(judge.names, subject.names)), None
    for program in _forms(prepared):
        try:
            model = to_onnx(program, subject.examples[0], _OPSET, path.parent, names)
            files = save_onnx(model, path)
            used = [subject.names.index(str(value.name)) for value in model.graph.inputs]
            results = run_onnx(path, [[inputs[i].numpy() for i in used] for inputs in judge.inputs])
        except ExportError as error:
            finding = error.findings[0]
            continue
        except Exception as error:
            finding = Finding(
                "onnx-failed", "PyTorch cannot write the model as ONNX", why=summarize(error)
            )
            continue
        verdict = judge.verdict(results, options.tolerance_for(False))
        if not verdict.failures:
            summary = f"error {max(output.error for output in verdict.errors):.2g}"
            prepared.report.targets.append(TargetResult("onnx", "run in onnxruntime", summary))
            return model, files
        finding = Finding("mismatch", f"in onnxruntime, {verdict.failures[0][1]}")
    assert finding
    raise ExportError([finding])


def unique_names(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    return [f"output.{name}" if name in inputs else name for name in outputs]


def _forms(prepared: Prepared) -> Iterator[Program]:
    """ONNX has most of what ncnn lacks, so the graph is first tried with few rules applied."""
    if not prepared.subject.dynamic_axes:
        yield _FewRules(replace_recurrences(prepared.captured)[0], (), {}).run()
    yield prepared.program


class _FewRules(Lowerer):
    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        is_spelling = op.is_view or "scatter" in op.__name__ or "copy" in op.__name__
        if op.namespace != "aten" or op.overloadpacket in _BY_RULE or is_spelling or self.replacing:
            return super().replace(op, args, kwargs, types)
        return self.builder.call(op, args, kwargs, types)
