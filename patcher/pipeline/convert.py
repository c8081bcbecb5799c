"""The way through: plan -> convert each part -> link -> prove -> quantise -> publish."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from patcher.bundle.bundle import Bundle
from patcher.bundle.destinations import Destinations
from patcher.bundle.publishing import publish, record_of
from patcher.errors import ExportError, Journal
from patcher.pipeline.frame import framed
from patcher.pipeline.part import convert_part
from patcher.pipeline.proving import Proved, on_request, proved
from patcher.precision.quantize.choosing import quantize
from patcher.precision.quantize.goals import (
    check_calibration,
    goals,
    left_in_float,
    quantization_of,
)
from patcher.precision.summary import precision_report, with_forms
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.targets.registry import Targets
from patcher.tasks.plan import Cases, Converted, Plan
from patcher.tasks.registry import task_named
from patcher.verify.proof import Workspace
from patcher.verify.requirements import matching


@dataclass(frozen=True)
class Export:
    first: Converted  # of the parts
    report: Report


def convert(
    subject: Subject, options: Options, destinations: Destinations, notes: Sequence[Finding] = ()
) -> Export:
    """Writes to `destinations` only once ncnn has matched the model."""
    targets, tolerances = Targets.of(options, with_this_machine=True), options.tolerances
    with framed(subject, options) as (journal, workspace):
        check_calibration(subject, options.quantization)
        plan = task_named(options.task)(subject, options.state, workspace.folder)
        journal.add(Report([*notes]) + plan.report)

        parts = []
        for part in plan.parts():
            parts.append(convert_part(part, options, targets, destinations, workspace))
            journal.add(parts[-1].report)

        bundle, first = plan.link([part.graph for part in parts]), parts[0]
        cases = plan.cases(lambda: Cases.of(first.prepared, first.route))
        wanted = matching(cases.sets, [workspace.here, *targets.devices], tolerances)
        proof = floats = proved(bundle.write(workspace.folder), wanted, workspace, cases.route)
        journal.add(cases.report + proof.report + targets.absences())
        journal.add(precision_report([part.choice for part in parts], targets.devices))

        if quantization := quantization_of(first.prepared.subject, options.quantization):
            try:
                bundle, proof = _quantized(plan, parts, floats, quantization, targets, workspace)
                journal.add(proof.report)
            except ExportError as error:
                if options.quantization:
                    raise
                # Retry: nobody asked for int8, so the float files will do.
                journal.add([left_in_float(error)])

        tests = cases.sets[0]
        asked = on_request(tests, bundle.nets, options, targets, must_match=proof is floats)
        journal.add(proved(proof.files, asked, workspace, cases.route).report)

        if destinations:
            record = record_of(journal.report, bundle, tests.inputs) | plan.described()
            journal.add(publish(proof.files, proof.digest, record, first.side_files, destinations))
    return Export(first, replace(journal.report, layers=with_forms(journal.report.layers, bundle)))


def _quantized(
    plan: Plan,
    parts: Sequence[Converted],
    floats: Proved,
    wanted: Quantization,
    targets: Targets,
    workspace: Workspace,
) -> tuple[Bundle, Proved]:
    """A second round of precision -> link -> prove."""
    data = plan.calibrated(parts, wanted, workspace)
    with Journal() as journal:
        journal.add(data.findings)
        pairs = zip(parts, data.graphs, strict=True)
        results = [quantize(part.graph, graph, wanted, workspace) for part, graph in pairs]
        files = (bundle := plan.link([x.graph for x in results])).write(workspace.folder)
        devices = [workspace.here, *targets.devices]
        proof = proved(files, goals(files, floats.files, results, data, wanted, devices), workspace)
    return bundle, replace(proof, report=journal.report + proof.report)
