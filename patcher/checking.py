"""All that can be found out without running pnnx."""

from functools import cache
from pathlib import Path
from typing import Any

from patcher.capture.dynamic import capture_all_sizes
from patcher.conversion import convert, through_onnx
from patcher.options import Options
from patcher.pipeline import output_names, prepared, reporting
from patcher.report.summary import Report
from patcher.sources.subject import Subject
from patcher.targets.half_precision import risk_findings, weight_risks
from patcher.toolchain.files import scratch_folder
from patcher.verify.judge import Judge
from patcher.verify.trials import FreshTrials, example_trials


def check_model(subject: Subject, options: Options) -> Report:
    """Vulkan is the exception: running on it takes files, so they are made and thrown away."""
    if options.wants_vulkan:
        ready, _ = convert(subject, options, {})
        return ready.report
    if subject.is_onnx and options.targets:  # it is not on its way to ncnn
        with reporting(subject, options) as report:
            _check_onnx_targets(subject, options, report)
        return report
    with prepared(subject, options) as ready:
        ready.verify_in_torch(options)
        risks = weight_risks(ready.program) if options.fp16 else []
        ready.report.findings += risk_findings(risks, "`convert` keeps its layer in fp32")
        if options.targets:
            with scratch_folder(0) as folder:
                through_onnx(ready, options, folder, None)
    return ready.report


def _check_onnx_targets(subject: Subject, options: Options, report: Report) -> None:
    from patcher.targets.other_runtimes import check_other_runtimes
    from patcher.toolchain.onnx_runner import save_onnx

    source: Any = subject.function
    trials = example_trials(subject)
    captured = cache(lambda: capture_all_sizes(subject, options.disable))

    @cache
    def judge() -> Judge:
        fresh = FreshTrials(subject, captured().program, trials[0]).run()
        return Judge(output_names(captured().results), trials + fresh)

    with scratch_folder(0) as folder:

        @cache
        def onnx() -> tuple[Any, Path]:
            return source.model, save_onnx(source.model, folder / "model.onnx")[0]

        check_other_runtimes(subject, lambda: captured().program, judge, onnx, options, report)
