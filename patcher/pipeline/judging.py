"""The stage that judges quantised files, on samples that calibration never saw."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from patcher.errors import ExportError
from patcher.pipeline.calibrating import Bench, Results
from patcher.report.findings import Finding
from patcher.report.summary import QuantizationSummary, Report, TargetResult
from patcher.sources.spec import FP16_TOLERANCE, ExportSpec, Quantization
from patcher.targets.registry import export_targets
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import NcnnRunner
from patcher.toolchain.samples import read_sample
from patcher.verify.quality import Quality, noise_share
from patcher.verify.test_set import TestSet

_MORE_NOISE = 4  # times this CPU's, which another device may have, since it rounds elsewhere


def judge(
    floats: NcnnFiles,
    quantized: NcnnFiles,
    samples: Sequence[Path],
    quality_of: Callable[[Results, Results], Quality],
    summary: QuantizationSummary,
    bench: Bench,
    wanted: Quantization,
    spec: ExportSpec,
    report: Report,
    after: Sequence[Path] = (),
) -> None:
    """Completes `summary`, and raises if a goal is missed. `after` leads up to the samples."""
    spec.on_step(f"Judging the {wanted.kind} files on {len(samples)} held-out samples")
    expected, actual = (bench.results(files, samples, 1, after) for files in (floats, quantized))
    summary.samples, summary.figures = len(samples), quality_of(expected, actual).figures()
    summary.float_seconds, summary.seconds = expected.seconds, actual.seconds
    summary.float_bytes, summary.bytes = (
        sum(path.stat().st_size for path in files.folder.glob("*.bin"))
        for files in (floats, quantized)
    )
    report.quantization = summary
    if wanted.calibration is None and not wanted.is_restored:
        message = (
            "with no calibration, the quality was judged on generated inputs and not on real ones"
        )
        report.findings.append(
            Finding("calibration", message, "warning", next="give --calibration some real inputs")
        )
    if wanted.bits == 4 and actual.seconds > expected.seconds:
        times = actual.seconds / expected.seconds
        message = f"int4 saves only space: on this CPU it takes {times:.1f} times as long as float"
        report.findings.append(Finding("quantize", message, "warning", next="int8 is faster"))
    if missed := [figure for figure in summary.figures if not figure.is_met]:
        needed = math.ceil(10 * wanted.max_loss * max(figure.loss for figure in missed)) / 10
        message = f"{wanted.kind} loses too much: {'; '.join(map(str, missed))}"
        advice = f"--max-loss {needed:g} allows that much; more calibration samples may also help"
        raise ExportError([Finding("quantize", message, next=advice)])
    _check_devices(floats, quantized, samples, spec, report)


def _check_devices(
    floats: NcnnFiles, files: NcnnFiles, samples: Sequence[Path], spec: ExportSpec, report: Report
) -> None:
    if not (targets := export_targets(spec)):
        return
    inputs = list(read_sample(min(samples, key=lambda path: path.stat().st_size)).values())
    (want,), (here,) = (NcnnRunner(each, spec.timeout).run([inputs]) for each in (floats, files))
    allowed = _MORE_NOISE * max(map(noise_share, want, here)) + FP16_TOLERANCE**2
    for target in targets:
        for backend in (each.backend for each in target.requirements(TestSet([], []))):
            spec.on_step(f"Running the quantised files on {backend.name}")
            (there,) = NcnnRunner(files, spec.timeout, backend).run([inputs])
            noise = max(map(noise_share, want, there))
            if not noise <= allowed:
                message = f"on {backend.name}, the quantised files are noisier than here"
                raise ExportError([Finding("mismatch", message, stage="ncnn")])
            summary = f"signal to noise {-10 * math.log10(max(noise, 1e-20)):.0f} dB, on one sample"
            report.targets.append(
                TargetResult(target.name, f"quantised, on {backend.name}", summary)
            )
