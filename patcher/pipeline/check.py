"""All that can be found out without running pnnx."""

from dataclasses import replace

from patcher.bundle.files import new_folder
from patcher.diagnose.locating import Route, mismatches
from patcher.errors import ExportError, Journal
from patcher.interface.preparing import Prepared, with_test_set
from patcher.pipeline.convert import convert
from patcher.pipeline.frame import each_part, framed
from patcher.pipeline.part import lower_part
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.sources.subject import Subject
from patcher.targets.half_precision import risk_findings, weight_risks
from patcher.targets.model_checks import check_and_write_onnx, check_onnx_file
from patcher.targets.registry import Targets
from patcher.tasks.plan import Part
from patcher.tasks.registry import task_named
from patcher.verify.in_torch import run_in_torch


def check_model(subject: Subject, options: Options) -> Report:
    """The exception is a target that runs ncnn's files: they are made and thrown away."""
    targets, tolerance = Targets.of(options), options.tolerances.of(False)
    if any(target.takes_ncnn_files for target in targets.each):
        return convert(subject, options, {}).report
    with framed(subject, options) as (journal, workspace):
        if subject.is_foreign and targets.each:
            return journal.report + check_onnx_file(subject, targets, workspace.folder)
        plan = task_named(options.task)(subject, options, workspace.folder)
        plan, parts = each_part(plan, lambda part: proved_in_torch(part, options))
        journal.add(plan.report)
        for ready in parts:
            journal.add(ready.report)
            risks = weight_risks(ready.program) if options.fp16 else []
            journal.add(risk_findings(risks, "`convert` keeps its layer in fp32"))
            folder = new_folder(workspace.folder)
            journal.add(check_and_write_onnx(ready, targets, tolerance, folder, None)[1])
    return journal.report


def proved_in_torch(part: Part, options: Options, has_loader: bool = True) -> Prepared:
    """Its report is that of every stage so far."""
    with Journal() as journal:
        journal.add((lowered := lower_part(part, options.capture, has_loader)).report)
        journal.add((ready := with_test_set(lowered)).report)
        tests, tolerance = ready.tests, options.tolerances.of(False)
        verdict = tests.verdict([run_in_torch(ready.program, x) for x in tests.inputs], tolerance)
        if verdict.failures:
            route = Route(ready.subject, ready.captured, ready.program)
            raise ExportError(mismatches(verdict, tests, tolerance, "the patched model", route))
    return replace(ready, report=journal.report)
