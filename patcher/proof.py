"""Proves ncnn files, whoever made them: on the CPU, on Vulkan and on repeats, as asked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from patcher.errors import ExportError
from patcher.options import Options
from patcher.report.findings import Origin
from patcher.report.summary import Report
from patcher.targets import vulkan
from patcher.targets.half_precision import half_risks, risk_findings
from patcher.targets.mending import Mender
from patcher.verify.compare import Results
from patcher.verify.judge import Judge
from patcher.verify.layer_table import LayerTable, layer_table
from patcher.verify.locating import Route
from patcher.verify.repeats import repeat_findings, thread_counts


def prove(
    route: Route, judge: Judge, options: Options, report: Report, mender: Mender | None
) -> None:
    """Raises unless the files pass. A `mender` may change them first."""
    files, program, example = route.files, route.lowered or route.captured, judge.inputs[0]
    assert files
    table = cache(lambda: layer_table(files, program, example))

    def origin_of(layer: str) -> Origin:
        return (mender.table if mender and mender.kept else table()).origin(layer)

    with _layers_recorded(table, options, report):
        options.on_step("Verifying in ncnn")
        results: Sequence[Results] = files.run(judge.inputs)
        if mender:
            results = mender.mend(judge, options, results)
        elif options.wants_vulkan:
            advice = f"`convert --target {vulkan.NAME}` keeps its layer in fp32"
            report.findings += risk_findings(half_risks(program, example), advice)
        tolerance = options.tolerance_for(mender.has_fp16 if mender else options.fp16)
        report.errors = judge.require_match(results, tolerance, "ncnn", route)
        report.trials, report.repeats = len(judge.trials), options.repeat
        if options.wants_vulkan:
            vulkan.check_on_vulkan(files, judge, options, report, origin_of, mender)
            if mender and mender.kept:  # the files may have changed
                report.errors = judge.require_match(
                    files.run(judge.inputs), tolerance, "ncnn", route
                )
        report.findings += mender.findings() if mender else []
        for backend in thread_counts() if options.repeat else ():
            options.on_step(f"Repeating on {backend.name}")
            report.findings += repeat_findings(
                files, judge, backend, options.repeat, tolerance, origin_of
            )
    if not report.ok:
        raise ExportError([])


@contextmanager
def _layers_recorded(
    table: Callable[[], LayerTable], options: Options, report: Report
) -> Iterator[None]:
    """For the page's plots, which matter most when the block fails."""
    try:
        yield
    finally:
        if options.record_layers:
            with suppress(ExportError):
                report.layers = table().records()
                report.tolerance = options.tolerance_for(options.fp16)
