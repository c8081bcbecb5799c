"""The way through for the `onnx` command: rewrite, check the targets, verify, write."""

from pathlib import Path

from patcher.onnx.model import OnnxModel
from patcher.onnx.rewrite import ScanOptions, rewrite_onnx, verify_and_write
from patcher.report.summary import Report
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import Subject
from patcher.targets.registry import chosen_targets


def rewrite_file(
    source: OnnxModel, subject: Subject, scans: ScanOptions, spec: ExportSpec, out: Path
) -> Report:
    rewritten = rewrite_onnx(source, subject, scans, spec)
    for target in chosen_targets(spec):
        target.check_rewritten(rewritten.model, rewritten.added, rewritten.report)
    if rewritten.report.ok:
        verify_and_write(source, subject, rewritten, out, spec)
    return rewritten.report
