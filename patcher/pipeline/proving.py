"""Puts files to the proof, and has each failure traced to its layer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from patcher.bundle.cpp.folder import Travelling
from patcher.bundle.files import Files
from patcher.devices.device import Device
from patcher.devices.runner import RunnerDevice
from patcher.diagnose.explaining import Tracer, crashes_located, explained
from patcher.diagnose.layer_table import layer_records
from patcher.diagnose.locating import Route
from patcher.errors import ExportError, Journal
from patcher.net.net import Net
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.targets.registry import Targets
from patcher.verify.faults import fault_findings
from patcher.verify.proof import Requirement, Workspace, prove, target_results
from patcher.verify.requirements import Steady, Timed, matching
from patcher.verify.test_set import TestSet


@dataclass(frozen=True)
class Proved:
    files: Files
    digest: str  # that the evidence is for
    report: Report


def proved(
    files: Files,
    requirements: Sequence[Requirement],
    workspace: Workspace,
    explain: Tracer = lambda evidence, files: evidence.verdict.report,
) -> Proved:
    """It raises unless the files meet them all."""
    evidence = prove(files, requirements, workspace)
    with Journal() as journal:
        for each in evidence:
            journal.add(explain(each, files))
        journal.add(target_results(evidence))
        journal.stop_at_errors()
    return Proved(files, evidence[0].digest if evidence else "", journal.report)


def on_request(
    tests: TestSet,
    nets: Callable[[], list[Net]],
    options: Options,
    targets: Targets,
    must_match: bool = True,
) -> list[Requirement]:
    """What `repeat` and `profile` ask for."""
    here, times = Device(options.timeout), targets.repeats(options.repeat)
    steady = Steady.on_any_threads(here, tests, options.tolerances.here, times, must_match)
    remote = (x for x in targets.devices if isinstance(x, RunnerDevice) and not x.most_cases)
    steady += [Steady(x, tests, options.tolerances.of(True), times, False) for x in remote if times]
    return [
        *steady,
        *([Timed(replace(here, threads=1), tests.trials[0], nets())] if options.profile else []),
    ]


def travelling(files: Files, sets: Sequence[TestSet], here: Device) -> list[Travelling]:
    """A case for each method."""
    cases = [tests.trials[0].arrays for tests in sets if not tests.is_run]
    return [*map(Travelling, cases, here.run(files, cases))]


def require_right_graph(
    files: Files,
    tests: TestSet,
    route: Route,
    options: Options,
    targets: Targets,
    workspace: Workspace,
) -> Report:
    """For one graph by itself. The report has only its layers, which matter most if it fails."""
    here = workspace.here
    with Journal() as journal:
        if options.report:
            with suppress(ExportError):
                layers = layer_records(files, here, route.program, tests.inputs[0])
                journal.add(Report(layers=layers, tolerance=options.tolerances.here))
        wanted = matching([tests], [here, *targets.devices], options.tolerances)
        with crashes_located(route, files, here, tests.trials[0]):
            proved(files, wanted, workspace, partial(explained, route))
        journal.add(fault_findings(files, here, tests.trials[0]))
        journal.stop_at_errors()
    return journal.report
