"""The checks for targets that take ONNX, not ncnn's files."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir

from patcher.errors import ExportError
from patcher.graph.ir import Program
from patcher.options import Options
from patcher.report.findings import Finding, has_errors
from patcher.report.summary import Report, TargetResult
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks, risk_findings
from patcher.targets.opencl import RUNTIMES, check_images
from patcher.targets.pulsar2 import check_operators
from patcher.toolchain.mnn_runner import run_mnn
from patcher.verify.judge import Judge

Onnx = Callable[[], tuple[ir.Model, Path]]  # made only when a check needs it


def check_other_runtimes(
    subject: Subject,
    program: Callable[[], Program],
    judge: Callable[[], Judge],
    onnx: Onnx,
    options: Options,
    report: Report,
) -> None:
    for target in options.targets:
        options.on_step(f"Checking for {target.name}")
        if target.kind == "pulsar2":
            check_operators(onnx()[0], target, report)
        elif target.kind in RUNTIMES:
            check_images(subject, target, report)
            risks = half_risks(program(), subject.examples[0])
            report.findings += risk_findings(risks, RUNTIMES[target.kind].full_precision)
        if target.kind == "mnn":
            _compare_with_mnn(subject, judge, onnx, options, report)
    if has_errors(report.findings):
        raise ExportError([])


def _compare_with_mnn(
    subject: Subject, judge: Callable[[], Judge], onnx: Onnx, options: Options, report: Report
) -> None:
    if not find_spec("MNN"):
        advice = "pip install 'pnnx-patcher[mnn]' to compare its output"
        report.targets.append(TargetResult("MNN", "not run", advice))
        return
    model, path = onnx()
    inputs, outputs = (
        [str(v.name) for v in vs] for vs in (model.graph.inputs, model.graph.outputs)
    )
    used = [
        subject.names.index(name) if name in subject.names else i for i, name in enumerate(inputs)
    ]
    trials = [[tensors[i].numpy() for i in used] for tensors in judge().inputs]
    results, is_opencl = run_mnn(path, (inputs, outputs), trials, options.timeout)
    backend = "OpenCL" if is_opencl else "the CPU, because this MNN has no OpenCL device"
    verdict = judge().verdict(results, options.tolerance_for(is_opencl))
    report.findings += [
        Finding("mismatch", f"in MNN on {backend}, {how}") for _, how in verdict.failures
    ]
    summary = f"error {max(output.error for output in verdict.errors):.2g}"
    report.targets.append(TargetResult("MNN", f"run on {backend}", summary))
