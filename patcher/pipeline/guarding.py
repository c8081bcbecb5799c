"""The stage that lowers a graph together with the guards that it needs."""

from collections.abc import Sequence
from dataclasses import replace

from patcher.graph.ir import Program
from patcher.lowering.passes import Lowering, lower
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.runtime.manifest import GUARD
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import Subject
from patcher.toolchain.emit import assert_last_outputs
from patcher.verify.assumptions import Assumption
from patcher.verify.guards import Guards


def lower_with_guards(
    program: Program,
    assumptions: Sequence[Assumption],
    spec: ExportSpec,
    report: Report,
    has_loader: bool,
) -> tuple[Lowering, Guards]:
    """The guards are added to `program` too."""
    guards, first = Guards.of(assumptions), len(program.outputs)
    guards.add_to(program)
    lowering = lower(program, spec.disable)
    for number, guard in enumerate(() if lowering.findings else guards.guards):
        check = f"the loader refuses other inputs; without it, check that out{first + number} is 0"
        if not has_loader:
            check = "other inputs raise an error; only `patcher.export` keeps that check in ncnn"
        message = f"the files assume that {guard.claim}"
        _tell(report, Finding("guard", message, "warning", guard.origin, next=check))
    if has_loader or not guards.guards:
        return lowering, guards
    guards.remove_from(program)
    assert_last_outputs(lowering.program, [guard.about for guard in guards.guards])
    return lowering, Guards([])


def own_guard_findings(subject: Subject) -> list[Finding]:
    """For the guards that a model brings with it."""
    claims = (extra.about for extra in subject.extra_outputs if extra.role == GUARD)
    check = "the loader refuses other inputs"
    return [Finding("guard", f"the files assume that {x}", "warning", next=check) for x in claims]


def _tell(report: Report, guard: Finding) -> None:
    """A frozen value has its own warning already."""
    for place, known in enumerate(report.findings):
        if (known.code, known.origin, known.next) == ("frozen-value", guard.origin, ""):
            report.findings[place] = replace(known, next=guard.next)
            return
    report.findings.append(guard)
