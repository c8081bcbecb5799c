"""The way through: plan -> convert each part -> link -> prove -> quantise -> publish."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn

from patcher.bundle.bundle import Bundle
from patcher.bundle.destinations import Destinations
from patcher.bundle.publishing import publish, record_of
from patcher.errors import ExportError, Journal
from patcher.pipeline.frame import each_part, framed
from patcher.pipeline.part import convert_part
from patcher.pipeline.proving import Proved, on_request, proved, travelling
from patcher.precision.choosing import with_more_winograd
from patcher.precision.quantize.choosing import Quantized, quantize, within_fp16
from patcher.precision.quantize.goals import (
    check_calibration,
    goals,
    left_in_float,
    quantization_of,
)
from patcher.precision.summary import precision_report, with_forms, with_round_trips
from patcher.precision.whole import precise_to_the_end
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.targets.registry import Targets
from patcher.tasks.plan import Cases, Converted, Plan
from patcher.tasks.registry import task_named
from patcher.verify.proof import Workspace
from patcher.verify.requirements import Matches, matching


@dataclass(frozen=True)
class Export:
    first: Converted  # of the parts
    module: nn.Module | None  # that is called like the model, if that part is not
    report: Report


def convert(
    subject: Subject, options: Options, destinations: Destinations, notes: Sequence[Finding] = ()
) -> Export:
    """Writes to `destinations` only once ncnn has matched the model."""
    targets, tolerances = Targets.of(options, with_this_machine=True), options.tolerances
    with targets.connected(), framed(subject, options) as (journal, workspace):
        check_calibration(subject, options.quantization)
        plan = task_named(options.task)(subject, options, workspace.folder)
        journal.add(notes)
        plan, parts = each_part(
            plan, lambda x: convert_part(x, options, targets, destinations, workspace)
        )
        journal.add(sum((part.report for part in parts), plan.report))

        cases = plan.cases(lambda: Cases.of(parts[0].prepared, parts[0].route))
        if plan.adds_up_errors:
            parts = _precise_to_the_end(plan, parts, cases, targets, workspace)
        if not (quantization := quantization_of(parts[0].prepared.subject, options.quantization)):
            parts = [_sped_up(part, options, workspace) for part in parts]
        bundle, first = plan.link([part.graph for part in parts]), parts[0]
        wanted = matching(cases.sets, [workspace.here, *targets.devices], tolerances)
        proof = floats = proved(bundle.write(workspace.folder), wanted, workspace, cases.explain)
        journal.add(cases.report + proof.report + targets.absences())
        journal.add(precision_report([part.choice for part in parts], targets.devices))

        if quantization:
            try:
                bundle, proof = _quantized(plan, parts, floats, quantization, targets, workspace)
                journal.add(proof.report)
            except ExportError as error:
                if options.quantization:
                    raise
                # Retry: nobody asked for int8, so the float files will do.
                journal.add([left_in_float(error)])

        journal.report = with_round_trips(journal.report, bundle)
        tests = cases.sets[0]
        asked = on_request(tests, bundle.nets, options, targets, must_match=proof is floats)
        journal.add(proved(proof.files, asked, workspace, cases.explain).report)

        if destinations:
            side_files = first.side_files if plan.has_side_files else {}
            record = record_of(journal.report, bundle, tests.inputs) | plan.described()
            places = plan.destinations(destinations)
            journal.add(plan.limits(bundle.graphs))
            answered = travelling(proof.files, cases.sets, workspace.here) if options.cpp else []
            journal.add(publish(proof.files, proof.digest, record, side_files, places, answered))
    report = replace(journal.report, layers=with_forms(journal.report.layers, bundle))
    return Export(first, plan.as_module(), report)


def _precise_to_the_end(
    plan: Plan, parts: Sequence[Converted], cases: Cases, targets: Targets, workspace: Workspace
) -> list[Converted]:
    own = [part.choice for part in parts], [part.prepared for part in parts]
    devices, tolerances = targets.devices, plan.options.tolerances
    choices = precise_to_the_end(*own, plan.link, cases.sets, devices, tolerances, workspace)
    return [replace(part, choice=choice) for part, choice in zip(parts, choices, strict=True)]


def _sped_up(part: Converted, options: Options, workspace: Workspace) -> Converted:
    """Once it is settled which layers stay in fp32."""
    wanted = Matches.on(workspace.here, part.prepared.tests, options.tolerances)
    return replace(part, choice=with_more_winograd(part.choice, wanted, workspace))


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
    devices, pairs = [workspace.here, *targets.devices], [*zip(parts, data.graphs, strict=True)]
    if not any(data.graphs):
        raise ExportError([Finding("quantize", "the model has no layer to quantise")])

    def attempt(share: float) -> tuple[Bundle, Proved]:
        each = replace(wanted, max_loss=wanted.max_loss * share)
        results = [
            within_fp16(
                quantize(x.graph, graph, each, workspace), x.prepared.tests.trials, workspace
            )
            if graph
            else Quantized(x.graph, {}, [])
            for x, graph in pairs
        ]
        files = (bundle := plan.link([x.graph for x in results])).write(workspace.folder)
        proof = proved(files, goals(files, floats.files, results, data, wanted, devices), workspace)
        return bundle, replace(proof, report=Report([*data.findings]) + proof.report)

    with Journal() as journal:
        journal.add(data.findings)
        for share in data.shares[:-1]:
            with suppress(ExportError):  # retry: the graphs' losses add up, so each may have less
                return attempt(share)
        return attempt(data.shares[-1])
