"""Proves ncnn files, whoever made them: on the CPU, on Vulkan and on repeats, as asked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from patcher.errors import ExportError
from patcher.options import Options
from patcher.report.findings import Finding, Origin
from patcher.report.summary import Report
from patcher.targets import vulkan
from patcher.targets.half_precision import half_risks, risk_findings, weight_risks
from patcher.targets.mending import Mender
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.verify.compare import Results
from patcher.verify.judge import Judge
from patcher.verify.layer_table import layer_table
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

    with _layers_recorded(route, judge, options, report):
        options.on_step("Verifying in ncnn")
        results: Sequence[Results] = files.run(judge.inputs)
        if mender:
            results = _mended(
                files,
                judge,
                options,
                report,
                mender,
                results,
                bool(options.fp16 and weight_risks(program)),
            )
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


def _mended(
    files: NcnnFiles,
    judge: Judge,
    options: Options,
    report: Report,
    mender: Mender,
    results: Sequence[Results],
    has_risky_weights: bool,
) -> Sequence[Results]:
    """The results once the files have as much precision as they need, and no more."""

    def fails(results: Sequence[Results]) -> bool:
        return options.fp16 and bool(judge.verdict(results, options.tolerance_for(True)).failures)

    if not (has_risky_weights or options.wants_vulkan or fails(results)):
        return results
    options.on_step("Finding the layers that need fp32")
    mender.mend_weights()
    if options.wants_vulkan:
        mender.mend_activations()
    if fails(results := files.run(judge.inputs) if mender.kept else results):
        mender.round_weights()
        results = files.run(judge.inputs)
    # A tolerance that the user chose is a question about fp16, and deserves its answer.
    if options.tolerance is None and fails(results):
        exact = mender.full.run(judge.inputs)
        if not judge.verdict(exact, options.tolerance_for(False)).failures:
            mender.give_up_fp16()
            message = "fp16 weights change the result too much, so all are stored in fp32"
            advice = "a larger `tolerance` accepts them, at half the size"
            report.findings.append(Finding("fp16", message, "warning", next=advice))
            return files.run(judge.inputs)
    return results


@contextmanager
def _layers_recorded(
    route: Route, judge: Judge, options: Options, report: Report
) -> Iterator[None]:
    """For the page's plots, which matter most when the block fails."""
    try:
        yield
    finally:
        if options.record_layers and route.files:
            with suppress(ExportError):
                program, example = route.lowered or route.captured, judge.inputs[0]
                report.layers = layer_table(route.files, program, example).records()
                report.tolerance = options.tolerance_for(options.fp16)
