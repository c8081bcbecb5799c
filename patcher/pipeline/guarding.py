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
from patcher.verify.assumptions import Assumption
from patcher.verify.guards import Guards


def lower_with_guards(
    program: Program, assumptions: Sequence[Assumption], spec: ExportSpec, report: Report
) -> tuple[Lowering, Guards]:
    """The guards are added to `program` too. Those that ncnn could not compute are only told of."""
    wanted = guards = Guards.of(assumptions)
    first = len(program.outputs)
    while True:
        guards.add_to(program)
        lowering = lower(program, spec.disable)
        if not (lowering.findings and guards.guards):
            break
        guards.remove_from(program)
        blamed = {finding.origin for finding in lowering.findings}
        others = [guard for guard in guards.guards if guard.origin not in blamed]
        guards = Guards(others if len(others) < len(guards.guards) else [])
    if lowering.findings:
        return lowering, guards
    outputs = {id(guard): f"out{first + number}" for number, guard in enumerate(guards.guards)}
    for guard in wanted.guards:
        check = "nothing checks this when the files run: ncnn cannot compute it"
        if output := outputs.get(id(guard)):
            check = f"the loader refuses other inputs; without it, check that {output} is 0"
        message = f"the files assume that {guard.claim}"
        _tell(report, Finding("guard", message, "warning", guard.origin, next=check))
    return lowering, guards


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
