"""Puts files to the proof, and has each failure traced to its layer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from patcher.bundle.files import Files
from patcher.diagnose.explaining import explained
from patcher.diagnose.layer_table import layer_records
from patcher.diagnose.locating import Route
from patcher.errors import ExportError, Journal
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.targets.registry import Targets
from patcher.verify.faults import fault_findings
from patcher.verify.proof import Requirement, Workspace, prove, target_results
from patcher.verify.requirements import matching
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
    route: Route | None = None,
) -> Proved:
    """It raises unless the files meet them all."""
    evidence = prove(files, requirements, workspace)
    with Journal() as journal:
        for each in evidence:
            journal.add(
                explained(each, files, workspace.here, route) if route else each.verdict.report
            )
        journal.add(target_results(evidence))
        journal.stop_at_errors()
    return Proved(files, evidence[0].digest if evidence else "", journal.report)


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
        proved(
            files, matching([tests], [here, *targets.devices], options.tolerances), workspace, route
        )
        journal.add(fault_findings(files, here, tests.trials[0]))
        journal.stop_at_errors()
    return journal.report
