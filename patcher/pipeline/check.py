"""All that can be found out without running pnnx."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from patcher.capture.dynamic import capture_all_sizes
from patcher.pipeline.convert import convert
from patcher.pipeline.model_targets import check_targets, check_targets_and_write_onnx
from patcher.pipeline.preparing import output_names, prove_in_torch
from patcher.pipeline.reporting import reporting
from patcher.report.summary import Report
from patcher.sources.spec import GENERATE, ExportSpec
from patcher.sources.subject import Subject
from patcher.targets.half_precision import risk_findings, weight_risks
from patcher.targets.registry import chosen_targets
from patcher.targets.target import ModelForms, Target
from patcher.tasks.forward import entry_points
from patcher.tasks.generate.task import Generating
from patcher.toolchain.files import scratch_folder
from patcher.verify.test_set import TestSet
from patcher.verify.trials import FreshTrials, example_trials


def check_model(subject: Subject, spec: ExportSpec) -> Report:
    """The exception is a target that runs ncnn's files: they are made and thrown away."""
    targets = chosen_targets(spec)
    if any(target.takes_ncnn_files for target in targets):
        return convert(subject, spec, {}).report
    with reporting(subject, spec) as report:
        if subject.is_foreign and targets:  # it is not on its way to ncnn
            with scratch_folder(0) as scratch:
                _check_onnx_file(subject, targets, spec, scratch, report)
            return report
        is_generator = spec.task == GENERATE
        for entry in (
            Generating(subject, report).entry_points() if is_generator else entry_points(subject)
        ):
            prepared = prove_in_torch(entry.subject, entry.adjusted(spec), report)
            risks = weight_risks(prepared.program) if spec.fp16 else []
            report.findings += risk_findings(risks, "`convert` keeps its layer in fp32")
            if targets:
                with scratch_folder(0) as scratch:
                    check_targets_and_write_onnx(prepared, targets, spec, scratch, None, report)
    return report


def _check_onnx_file(
    subject: Subject, targets: Sequence[Target], spec: ExportSpec, scratch: Path, report: Report
) -> None:
    from patcher.onnx.runner import save_onnx
    from patcher.onnx.whole_model import OnnxFile

    source: Any = subject.function
    trials = example_trials(subject)
    captured = cache(lambda: capture_all_sizes(subject, spec.disable))
    onnx = cache(lambda: OnnxFile(source.model, save_onnx(source.model, scratch / "model.onnx")))

    @cache
    def tests() -> TestSet:
        fresh = FreshTrials(subject, captured().program, trials[0]).run()
        return TestSet(output_names(captured().results), trials + fresh)

    check_targets(
        ModelForms(subject, lambda: captured().program, tests, onnx), targets, spec, report
    )
