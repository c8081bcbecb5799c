"""The stage that lets each target look at the model itself, and that writes it as ONNX."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from patcher.errors import raise_errors
from patcher.pipeline.preparing import Prepared
from patcher.report.summary import Report
from patcher.sources.spec import ExportSpec
from patcher.targets.target import ModelForms, Target

if TYPE_CHECKING:
    from patcher.onnx.whole_model import OnnxFile


def check_targets_and_write_onnx(
    prepared: Prepared,
    targets: Sequence[Target],
    spec: ExportSpec,
    scratch: Path,
    destination: Path | None,
    report: Report,
) -> dict[Path, Path]:
    """Returns the ONNX files by their destinations, if one was asked for."""
    subject, captured, tests = prepared.subject, prepared.captured, prepared.tests

    @cache
    def onnx() -> "OnnxFile":
        from patcher.onnx.whole_model import write_onnx  # which takes seconds to import

        path = scratch / "onnx" / (destination.name if destination else "model.onnx")
        path.parent.mkdir()
        tolerance = spec.tolerance_for(False)
        file, result = write_onnx(subject, captured, prepared.program, tests, tolerance, path)
        report.targets.append(result)
        return file

    check_targets(ModelForms(subject, lambda: captured, lambda: tests, onnx), targets, spec, report)
    return {destination.with_name(path.name): path for path in onnx().paths} if destination else {}


def check_targets(
    model: ModelForms, targets: Sequence[Target], spec: ExportSpec, report: Report
) -> None:
    for target in targets:
        spec.on_step(f"Checking for {target.name}")
        target.check_model(model, report)
    raise_errors(report)
