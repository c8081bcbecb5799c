"""What is asked of quantised files, on samples that calibration never saw."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patcher.bundle.files import Files
from patcher.devices.arrays import Arrays
from patcher.devices.device import Device, Results
from patcher.errors import ExportError
from patcher.precision.quantize.choosing import FloatGraph, Quantized
from patcher.precision.quantize.quality import NOISE, Quality, noise_share
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.report.summary import QuantizationSummary, Report
from patcher.sources.calibration import Calibration
from patcher.sources.spec import FP16_TOLERANCE, Quantization
from patcher.sources.subject import Subject
from patcher.verify.proof import Requirement
from patcher.verify.test_set import Verdict

_MORE_NOISE = 4  # times this CPU's, which another device may have, since it rounds elsewhere
_NOISIER_THAN_ITS_FILE = 2  # in power


@dataclass(frozen=True)
class Calibrated:
    """What a task makes of the calibration data."""

    graphs: Sequence[FloatGraph | None]  # None for one that stays in float
    held_out: Sequence[Path]  # cases of the whole bundle
    quality: Callable[[Iterable[Path], Iterable[Arrays], Iterable[Arrays], float], Quality]
    findings: Sequence[Finding]
    lead_in: Sequence[Path] = ()  # which run first, to build up the state
    shares: Sequence[float] = (1,)  # of the loss that is allowed, which each graph gets in turn


def check_calibration(subject: Subject, wanted: Quantization | None) -> None:
    """Before the long work. An iterable from Python may not bear being read twice."""
    if wanted and isinstance(wanted.calibration, str | os.PathLike):
        next(iter(Calibration(subject, wanted)), None)


def quantization_of(subject: Subject, asked: Quantization | None) -> Quantization | None:
    """A quantised file goes back to int8 unasked, unless it is to be calibrated anew."""
    wanted = asked or Quantization("int8")
    if subject.rounding_noise is None or wanted.calibration is not None or wanted.bits != 8:
        return asked
    allowed = max(1, _NOISIER_THAN_ITS_FILE * subject.rounding_noise / NOISE.goal)
    return replace(wanted, max_loss=wanted.max_loss * allowed, is_restored=True)


def left_in_float(error: ExportError) -> Finding:
    message = "the file is quantised, but the ncnn files are in float"
    advice = "`--quantize int8 --calibration` quantises it anew, from samples"
    return Finding("quantize", message, "warning", why=error.findings[0].message, next=advice)


@dataclass(frozen=True)
class KeepsQuality(Requirement):
    data: Calibrated
    expected: Results  # of the float files
    wanted: Quantization
    summary: QuantizationSummary  # which it completes
    activity, is_raw = "Judging the quantised files in", False

    def cases(self) -> Sequence[Path]:
        return [*self.data.lead_in, *self.data.held_out]

    def judge(self, results: Results) -> Verdict:
        data, wanted, findings = self.data, self.wanted, []
        expected, actual = (Results(x.paths[len(data.lead_in) :]) for x in (self.expected, results))
        figures = data.quality(data.held_out, expected, actual, wanted.slack).figures()
        if missed := [figure for figure in figures if not figure.is_met]:
            needed = math.ceil(10 * wanted.max_loss * max(figure.loss for figure in missed)) / 10
            message = f"{wanted.kind} loses too much: {'; '.join(map(str, missed))}"
            advice = (
                f"--max-loss {needed:g} allows that much; more calibration samples may also help"
            )
            findings.append(Finding("quantize", message, next=advice))
        if wanted.calibration is None and not wanted.is_restored:
            message = "with no calibration, the quality was judged on generated inputs alone"
            advice = "give --calibration some real inputs"
            findings.append(Finding("calibration", message, "warning", next=advice))
        if wanted.bits == 4:
            message = "ncnn by itself runs int4 several times slower than float"
            advice = "load the files with the runtime, which widens the weights to 8 bits"
            findings.append(Finding("quantize", message, "warning", next=advice))
        seconds = {"seconds": results.seconds, "float_seconds": self.expected.seconds}
        summary = replace(self.summary, samples=len(data.held_out), figures=figures, **seconds)  # type: ignore[arg-type]
        return Verdict(report=Report(findings, quantization=summary))


@dataclass(frozen=True)
class AsQuietAsHere(Requirement):
    sample: Path
    expected: Arrays
    allowed: float  # the share of noise
    activity, method = "Running the quantised files on", "quantised, run on"

    def cases(self) -> Sequence[Path]:
        return [self.sample]

    def judge(self, results: Results) -> Verdict:
        noise = max(map(noise_share, self.expected, *results))
        message = f"on {self.device.name}, the quantised files are noisier than here"
        findings = [] if noise <= self.allowed else [Finding("mismatch", message, stage="ncnn")]
        summary = f"signal to noise {NOISE.shown(noise):.0f} dB for one sample"
        return Verdict(report=Report(findings), summary=summary)


def goals(
    files: Files,
    floats: Files,
    results: Sequence[Quantized],
    data: Calibrated,
    wanted: Quantization,
    devices: Sequence[Device],
) -> list[Requirement]:
    """For the quantised `files`. The first of the devices is this CPU."""
    step("Running the float files on the held-out samples")
    (here, *others), alone = devices, replace(devices[0], threads=1)
    size, float_size = (
        sum(Path(x.bin).stat().st_size for x in each.manifest.graphs) for each in (files, floats)
    )
    summary = QuantizationSummary(
        wanted.kind,
        sum(len(x.graph.precision.quantized) for x in results),
        [name for x in results for name in x.left_in_float],
        [layer for x in results for layer in x.costliest()],
        size,
        float_size,
    )
    expected = alone.results(floats, [*data.lead_in, *data.held_out], is_raw=False)
    requirements: list[Requirement] = [KeepsQuality(alone, data, expected, wanted, summary)]
    if others:
        sample = min(data.held_out, key=lambda path: path.stat().st_size)
        (want,), (got,) = (here.results(each, [sample]) for each in (floats, files))
        allowed = _MORE_NOISE * max(map(noise_share, want, got)) + FP16_TOLERANCE**2
        requirements += [AsQuietAsHere(device, sample, want, allowed) for device in others]
    return requirements
