"""The record of one run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patcher.report.findings import Finding, Origin, has_errors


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


@dataclass
class Report:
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

    @staticmethod
    def of_check(stored: dict[str, Any]) -> "Report":
        """From `asdict` of a report for which nothing ran in ncnn."""
        return Report(
            [
                Finding(**{**each, "origin": Origin(**each["origin"])})
                for each in stored["findings"]
            ],
            [AppliedPatch(**each) for each in stored["patches"]],
            targets=[TargetResult(**each) for each in stored["targets"]],
        )

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)

    @property
    def verdict(self) -> str:
        if count := sum(finding.is_error for finding in self.findings):
            return f"Failed with {count} error{'s' * (count > 1)}"
        if not self.errors:
            return "No errors found; pnnx and ncnn were not run"
        repeats = f", and {self.repeats} times over on one thread and on several" * bool(
            self.repeats
        )
        return f"Verified in {self.runner} on {self.trials} sets of inputs{repeats}"

    def __str__(self) -> str:
        lines = [str(finding) for finding in sorted(self.findings, key=lambda f: not f.is_error)]
        if self.patches and self.ok:
            width = max(len(patch.name) for patch in self.patches)
            lines += [
                "Patched:",
                *(f"  {p.name:<{width}}  x{p.count:<4} {p.why}" for p in self.patches),
            ]
        if self.targets:
            lines += ["Targets:", *(f"  {t.name} ({t.method}): {t.summary}" for t in self.targets)]
        errors = self.errors if self.ok else []
        lines.append(self.verdict + ":" * bool(errors))
        width = max((len(output.name) for output in errors), default=0)
        for output in errors:
            limit = f"tolerance {output.tolerance:g}" if output.tolerance else "exact"
            lines.append(f"  {output.name:<{width}}  error {output.error:.2g} ({limit})")
        if self.files:
            lines += ["Wrote:", *(f"  {path}" for path in self.files)]
        return "\n".join(lines)
