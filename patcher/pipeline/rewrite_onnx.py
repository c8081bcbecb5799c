"""The way through for the `onnx` command: rewrite, check the targets, verify, write."""

from pathlib import Path

from patcher.onnx.model import OnnxModel
from patcher.onnx.rewrite import ScanOptions, rewrite_onnx, verify_and_write
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.sources.subject import Subject
from patcher.targets.registry import Targets


def rewrite_file(
    source: OnnxModel, subject: Subject, scans: ScanOptions, options: Options, out: Path
) -> Report:
    rewritten, targets = rewrite_onnx(source, subject, scans), Targets.of(options).each
    checks = (target.check_rewritten(rewritten.model, rewritten.added) for target in targets)
    if not (report := sum(checks, rewritten.report)).ok:
        return report
    return report + verify_and_write(source, subject, rewritten.model, out, options.tolerances)
