"""The stage that proves ncnn files, whoever made them. It changes no file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from patcher.diagnose.layer_table import layer_origins, layer_records
from patcher.diagnose.locating import Route, mismatches
from patcher.errors import ExportError, raise_errors
from patcher.graph.sizes import Binding
from patcher.pipeline.through_pnnx import Built
from patcher.report.findings import Finding, Origin
from patcher.report.summary import Report
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import shapes_of
from patcher.targets.target import Target
from patcher.toolchain.ncnn_runner import Backend
from patcher.verify.repeats import repeat_findings, thread_counts
from patcher.verify.runs import Requirement, Runs
from patcher.verify.size_conditions import ValidSizes
from patcher.verify.test_set import TestSet

_NEAR_TIES = Finding(
    "ties",
    "a rounding, a comparison or a choice between near-equal values went the other way in ncnn",
    "warning",
    why="the values that it met differ by less than the tolerance, so either result is right",
)


def prove(
    runs: Runs,
    route: Route,
    tests: TestSet,
    targets: Sequence[Target],
    spec: ExportSpec,
    report: Report,
) -> None:
    """Raises unless the files pass: on this CPU, on each target, and on repeats."""
    route, tolerance = (
        replace(route, ncnn=runs.runner(), fp16=spec.fp16),
        spec.tolerance_for(spec.fp16),
    )
    example = tests.trials[0]

    @cache
    def origins() -> dict[str, Origin]:
        survey, program = runs.runner().survey(example.arrays), route.lowered or route.captured
        return layer_origins(runs.files.layers, survey, program, example.inputs)

    def origin_of(layer: str) -> Origin:
        return origins()[layer]

    with _layers_recorded(runs, route, tests, spec, report):
        spec.on_step("Verifying in ncnn")
        verdict = runs.verdict(Requirement(Backend(), tests, tolerance))
        if verdict.failures:
            raise ExportError(mismatches(verdict, tests, tolerance, "ncnn", route))
        report.errors, report.trials, report.repeats = (
            verdict.errors,
            len(tests.trials),
            spec.repeat,
        )
        if verdict.has_near_ties:
            report.findings.append(_NEAR_TIES)
        for target in targets:
            target.check_files(runs, tests, origin_of, report)
        raise_errors(report)
        for backend in thread_counts() if spec.repeat else ():
            spec.on_step(f"Repeating on {backend.name}")
            runner = runs.runner(backend)
            report.findings += repeat_findings(runner, tests, spec.repeat, tolerance, origin_of)
        raise_errors(report)


def proved_sizes(built: Built, runs: Runs, spec: ExportSpec) -> ValidSizes:
    """Tiny sizes take other paths in ncnn, so the range starts where it is proved."""
    valid, prepared = built.valid, built.prepared
    if not valid.ranges:
        return valid
    tests, tolerance = prepared.tests, spec.tolerance_for(spec.fp16)
    bindings = [prepared.captured.sizes.bind(shapes_of(inputs)) for inputs in tests.inputs]
    proved = {symbol: min(binding[symbol] for binding in bindings) for symbol in valid.ranges}
    for lowest in _lower_edges(valid, proved):
        with suppress(ExportError):
            trial = prepared.fresh.at_sizes(lowest)
            if trial and not tests.only([trial]).run(runs.runner(), tolerance).failures:
                return valid.starting_at(lowest)
    return valid.starting_at(proved)


def _lower_edges(valid: ValidSizes, proved: Binding) -> list[dict[Any, int]]:
    lowest = valid.smallest(proved)
    above = valid.starting_at({symbol: size + 1 for symbol, size in lowest.items()})
    return [edge for edge in (lowest, above.smallest(proved)) if edge != proved]


@contextmanager
def _layers_recorded(
    runs: Runs, route: Route, tests: TestSet, spec: ExportSpec, report: Report
) -> Iterator[None]:
    """For the page's plots, which matter most when the block fails."""
    try:
        yield
    finally:
        if spec.record_layers:
            with suppress(ExportError):
                program = route.lowered or route.captured
                report.layers = layer_records(runs.runner(), program, tests.inputs[0])
                report.tolerance = spec.tolerance_for(spec.fp16)
