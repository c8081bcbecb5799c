"""The stage that proves ncnn files, whoever made them. It changes no file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from patcher.diagnose.layer_table import layer_origins, layer_records
from patcher.diagnose.locating import Route, mismatches
from patcher.errors import ExportError, raise_errors
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import Binding
from patcher.net.layers import read_layers
from patcher.pipeline.preparing import Prepared
from patcher.pipeline.through_pnnx import Built
from patcher.report.findings import Finding, Origin
from patcher.report.profile import LayerTime
from patcher.report.summary import Report
from patcher.runtime.manifest import Manifest
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import shapes_of
from patcher.targets.target import Target
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import Backend, NcnnRunner
from patcher.verify.calls import run_of_calls
from patcher.verify.faults import fault_findings
from patcher.verify.repeats import repeat_findings, thread_counts
from patcher.verify.runs import Requirement, Runs
from patcher.verify.size_conditions import ValidSizes
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial

_SMALL_SIZES = 4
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
        report.errors, report.trials = verdict.errors, len(tests.trials)
        report.findings += fault_findings(runs.runner(), example)
        if verdict.has_near_ties:
            report.findings.append(_NEAR_TIES)
        for target in targets:
            target.check_files(runs, tests, origin_of, report)
        raise_errors(report)
        prove_steady(runs, tests, origin_of, spec, report)
    if spec.profile:
        report.profile = layer_times(runs.files, example, [origins()], spec)


def prove_steady(
    runs: Runs, tests: TestSet, origin_of: Callable[[str], Origin], spec: ExportSpec, report: Report
) -> None:
    report.repeats, tolerance = spec.repeats, spec.tolerance_for(spec.fp16)
    for backend in thread_counts() if spec.repeats else ():
        spec.on_step(f"Repeating on {backend.name}")
        runner = runs.runner(backend)
        report.findings += repeat_findings(runner, tests, spec.repeats, tolerance, origin_of)
    raise_errors(report)


def prove_state(prepared: Prepared, runs: Runs, spec: ExportSpec, report: Report) -> None:
    if not (calls := run_of_calls(prepared.subject, prepared.tests, prepared.fed_back)):
        return
    spec.on_step("Verifying a run of calls")
    results = runs.runner().run_in_turn([trial.arrays for trial in calls.trials])
    own = [outputs[: len(calls.names)] for outputs in results]
    if failures := calls.verdict(own, spec.tolerance_for(spec.fp16)).failures:
        why = "each call matches by itself, so the state drifts, or does not start as zeros"
        raise ExportError(Finding("mismatch", f"in ncnn, {how}", why=why) for _, how in failures)
    report.calls = len(calls.trials)


def layer_times(
    files: NcnnFiles, example: Trial, origins: Sequence[Mapping[str, Origin]], spec: ExportSpec
) -> list[LayerTime]:
    spec.on_step("Timing each layer")
    times = NcnnRunner(files, spec.timeout, Backend(threads=1)).times(example.arrays)
    graphs = filter(None, (manifest := Manifest.read(files.manifest), manifest.encoder))
    return [
        LayerTime(x.name, x.kind, places.get(x.name, Origin()).module, seconds[x.name])
        for graph, places, seconds in zip(graphs, origins, times, strict=True)
        for x in read_layers(files.folder / graph.param)
        if x.name in seconds
    ]


def proved_sizes(built: Built, runs: Runs, spec: ExportSpec) -> ValidSizes:
    """Tiny sizes take other paths in ncnn, so the range starts where it is proved."""
    valid, prepared = built.valid, built.prepared
    if not valid.ranges:
        return valid
    bindings = [prepared.captured.sizes.bind(shapes_of(x)) for x in prepared.tests.inputs]
    proved: Binding = {s: min(binding[s] for binding in bindings) for s in valid.ranges}
    rungs = []
    for number, sizes in enumerate(valid.lowest(proved, _SMALL_SIZES)):
        alone = [{**proved, s: sizes[s]} for s in sizes if number == 0 and len(sizes) > 1]
        others = [prepared.fresh.at_sizes(each) for each in alone if valid.allows(each)]
        if trial := prepared.fresh.at_sizes(sizes):
            rungs.append((sizes, [trial, *filter(None, others)]))

    def passes(trials: list[Trial]) -> bool:
        with suppress(ExportError):
            verdict = prepared.tests.only(trials).run(runs.runner(), spec.tolerance_for(spec.fp16))
            return not verdict.failures and all(
                _has_its_shapes(prepared.captured, t) for t in trials
            )
        return False

    for start, (sizes, _) in enumerate(rungs):
        if passes([trial for _, trials in rungs[start:] for trial in trials]):
            return valid.starting_at(sizes)
    return valid.starting_at(proved)


def _has_its_shapes(program: Program, trial: Trial) -> bool:
    """A comparison overlooks axes of size 1, and the loader would not give the model's."""
    binding = program.sizes.bind(shapes_of(trial.inputs))
    pairs = zip(program.outputs, trial.expected, strict=False)
    return all(program.sizes.resolve(type_of(node).shape, binding) == x.shape for node, x in pairs)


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
