"""The stage that lets each target look at the model itself, and that writes it as ONNX."""

from functools import cache
from pathlib import Path
from typing import Any

from patcher.capture.dynamic import capture_all_sizes
from patcher.interface.preparing import Prepared, output_names
from patcher.report.summary import Report
from patcher.sources.subject import Subject
from patcher.targets.registry import Targets
from patcher.targets.target import ModelForms
from patcher.verify.test_set import TestSet
from patcher.verify.trials import FreshTrials, example_trials


def check_and_write_onnx(
    ready: Prepared, targets: Targets, tolerance: float, scratch: Path, destination: Path | None
) -> tuple[dict[Path, Path], Report]:
    """Gives the ONNX files by their destinations, if one was asked for."""

    @cache
    def onnx() -> Any:
        from patcher.onnx.whole_model import write_onnx  # which takes seconds to import

        path = scratch / "onnx" / (destination.name if destination else "model.onnx")
        path.parent.mkdir()
        return write_onnx(
            ready.subject, ready.captured, ready.program, ready.tests, tolerance, path
        )

    forms = ModelForms(
        ready.subject, lambda: ready.captured, lambda: ready.tests, lambda: onnx()[0]
    )
    report = targets.check_model(forms)
    files = {destination.with_name(x.name): x for x in onnx()[0].paths} if destination else {}
    return files, report + Report(targets=[onnx()[1]] if onnx.cache_info().currsize else [])


def check_onnx_file(subject: Subject, targets: Targets, scratch: Path) -> Report:
    """For a file that is not on its way to ncnn."""
    from patcher.onnx.runner import save_onnx
    from patcher.onnx.whole_model import OnnxFile

    source: Any = subject.function
    trials, captured = example_trials(subject), cache(lambda: capture_all_sizes(subject, ()))
    onnx = cache(lambda: OnnxFile(source.model, save_onnx(source.model, scratch / "model.onnx")))

    @cache
    def tests() -> TestSet:
        fresh = FreshTrials(subject, captured().program, trials[0]).run()
        return TestSet(output_names(captured().results), trials + fresh)

    return targets.check_model(ModelForms(subject, lambda: captured().program, tests, onnx))
