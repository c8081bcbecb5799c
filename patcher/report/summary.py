"""The record of one run."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from patcher.report.findings import Finding, has_errors
from patcher.report.profile import LayerTime, profile_lines

_COSTLY_SHOWN = 3
_REASONS_SHOWN = 6  # in the terminal; the page, the manifest and the JSON have every layer


@dataclass(frozen=True)
class AppliedPatch:
    name: str
    why: str
    count: int


@dataclass(frozen=True)
class OutputError:
    """The largest difference from the model, as a share of the output's scale."""

    name: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class BlobLine:
    name: str
    shape: str
    dtype: str


@dataclass(frozen=True)
class TargetResult:
    name: str
    method: str  # which says whether anything ran, and where
    summary: str


@dataclass(frozen=True)
class LayerRecord:
    name: str
    kind: str
    module: str
    error: float | None  # None where PyTorch has nothing to compare it with
    scale: float
    precision: str = ""


@dataclass(frozen=True)
class KeptLayer:
    name: str
    kind: str
    module: str
    reason: str


@dataclass(frozen=True)
class PrecisionSummary:
    """How the files compute under ncnn's default options, on ARM and on Vulkan."""

    fp16_share: float  # of the multiply-adds
    in_fp32: list[KeptLayer]
    predicted_error: float
    evidence: str  # what was run, and what was only predicted
    gpu_round_trips: dict[str, int] = field(default_factory=dict)  # by their cause

    @property
    def on_vulkan(self) -> str:
        causes = ", ".join(f"{count} for {x}" for x, count in self.gpu_round_trips.items())
        return causes and f"On Vulkan, values make round trips to the CPU: {causes}"

    @property
    def headline(self) -> str:
        if not self.in_fp32:
            return "Every layer may compute in fp16"
        share = math.floor(self.fp16_share * 1000) / 10
        return (
            f"{share:g}% of the multiply-adds stay in fp16, and {len(self.in_fp32)} layers in fp32"
        )

    def lines(self) -> list[str]:
        by_reason = defaultdict(list)
        for layer in self.in_fp32:
            by_reason[layer.reason].append(layer.name)
        reasons = [f"{_some_of(names)} kept in fp32: {why}" for why, names in by_reason.items()]
        return [
            self.headline,
            *reasons[:_REASONS_SHOWN],
            self.evidence,
            *filter(None, [self.on_vulkan]),
        ]


@dataclass(frozen=True)
class QualityFigure:
    output: str
    measure: str
    value: float
    goal: float
    loss: float  # as a multiple of the one that the goal allows
    is_met: bool  # a miss that is within the error of sampling counts as met

    def __str__(self) -> str:
        doubt = ", within the error of sampling" if self.is_met and self.loss > 1 else ""
        return f"{self.output}: {self.measure} {self.value:.5g} (goal {self.goal:.5g}{doubt})"


@dataclass(frozen=True)
class CostlyLayer:
    name: str
    module: str
    form: str
    share: float  # of its graph's noise


@dataclass(frozen=True)
class QuantizationSummary:
    """Beside the float files, on held-out samples. Times are for a sample, on one thread here."""

    kind: str
    layers: int
    left_in_float: list[str]
    costliest: list[CostlyLayer]
    bytes: int
    float_bytes: int
    samples: int = 0
    figures: list[QualityFigure] = field(default_factory=list)
    seconds: float = 0
    float_seconds: float = 0

    def lines(self) -> list[str]:
        left = f", and {_some_of(self.left_in_float)} left in float" if self.left_in_float else ""
        costliest = (f"{x.module or x.name} {x.share:.0%}" for x in self.costliest[:_COSTLY_SHOWN])
        return [
            f"{self.layers} layers in {self.kind}{left}",
            f"{self.bytes / 1e6:.3g} MB, from {self.float_bytes / 1e6:.3g} MB in float",
            f"{self.seconds * 1e3:.4g} ms a sample here, from {self.float_seconds * 1e3:.4g} ms",
            *(f"{figure}, on {self.samples} held-out samples" for figure in self.figures),
            f"Most of the noise: {', '.join(costliest)}",
        ]


def _some_of(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


@dataclass(frozen=True)
class Report:
    """Each stage gives its own part, and the parts are added up."""

    findings: list[Finding] = field(default_factory=list)
    patches: list[AppliedPatch] = field(default_factory=list)
    errors: list[OutputError] = field(default_factory=list)
    targets: list[TargetResult] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)
    tolerance: float = 0
    trials: int = 0
    repeats: int = 0
    runner: str = "ncnn"
    files: list[Path] = field(default_factory=list)
    precision: PrecisionSummary | None = None
    calls: int = 0  # in the run that proved the state
    quantization: QuantizationSummary | None = None
    inputs: list[BlobLine] = field(default_factory=list)  # of the files that were written
    outputs: list[BlobLine] = field(default_factory=list)
    valid_sizes: list[str] = field(default_factory=list)
    profile: list[LayerTime] = field(default_factory=list)

    def __add__(self, later: "Report") -> "Report":
        """Lists are joined. Any other field is the later one's, if that sets it."""
        pairs = {f: (getattr(self, f.name), getattr(later, f.name)) for f in fields(self)}
        changed = {f.name: b for f, (_, b) in pairs.items() if b != f.default}
        joined = {f.name: a + b for f, (a, b) in pairs.items() if isinstance(a, list)}
        return replace(self, **changed | joined)

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)

    @property
    def verdict(self) -> str:
        if count := sum(finding.is_error for finding in self.findings):
            return f"Failed with {count} error{'s' if count > 1 else ''}"
        if not self.errors:
            return "No errors found; pnnx and ncnn were not run"
        verified = f"Verified in {self.runner} on {self.trials} sets of inputs"
        if self.quantization:
            verified = verified.replace("Verified", "Verified before quantising,")
        if self.calls:
            verified += f" and a run of {self.calls} calls"
        if self.repeats:
            return f"{verified}, and {self.repeats} times over on one thread and on several"
        return verified

    def __str__(self) -> str:
        lines = [str(finding) for finding in sorted(self.findings, key=lambda f: not f.is_error)]
        if self.patches and self.ok:
            width = max(len(patch.name) for patch in self.patches)
            lines += [
                "Patched:",
                *(f"  {p.name:<{width}}  x{p.count:<4} {p.why}" for p in self.patches),
            ]
        if self.inputs:
            taken = (f"{blob.name} {blob.shape} {blob.dtype}".rstrip() for blob in self.inputs)
            lines += ["Inputs:", *(f"  {line}" for line in (*taken, *self.valid_sizes))]
        lines += profile_lines(self.profile)
        if self.precision and self.ok:
            lines += ["On a phone:", *(f"  {line}" for line in self.precision.lines())]
        if self.quantization:
            lines += ["Quantised:", *(f"  {line}" for line in self.quantization.lines())]
        if self.targets:
            lines += ["Targets:", *(f"  {t.name} ({t.method}): {t.summary}" for t in self.targets)]
        errors = self.errors if self.ok else []
        lines.append(f"{self.verdict}:" if errors else self.verdict)
        width = max((len(output.name) for output in errors), default=0)
        for output in errors:
            limit = f"tolerance {output.tolerance:g}" if output.tolerance else "exact"
            lines.append(f"  {output.name:<{width}}  error {output.error:.2g} ({limit})")
        if self.files:
            lines += ["Wrote:", *(f"  {path}" for path in self.files)]
        return "\n".join(lines)
