"""What is asked of any files: that they match the model, and give the same results each time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from patcher.devices.device import Device, Results
from patcher.net.net import Net
from patcher.report.findings import Finding
from patcher.report.profile import LayerTime
from patcher.report.summary import Report
from patcher.sources.spec import Tolerances
from patcher.verify.distance import error_between
from patcher.verify.proof import Requirement
from patcher.verify.test_set import TestSet, Verdict
from patcher.verify.trials import Trial

_THREADS = {"one thread": 1, "4 threads": 4}
_NEAR_TIES = Finding(
    "ties",
    "a rounding, a comparison or a choice between near-equal values went the other way in ncnn",
    "warning",
    why="the values that it met differ by less than the tolerance, so either result is right",
)


@dataclass(frozen=True)
class Matches(Requirement):
    tests: TestSet
    tolerance: float

    @staticmethod
    def on(device: Device, tests: TestSet, tolerances: Tolerances) -> "Matches":
        tests = tests.smallest(device.most_cases) if device.most_cases else tests
        return Matches(device, tests, tolerances.of(tolerances.fp16 or device.uses_fp16))

    @property
    def is_raw(self) -> bool:
        return not self.tests.is_run

    def cases(self) -> Sequence[Trial]:
        return self.tests.trials

    def judge(self, results: Results) -> Verdict:
        wanted = len(self.tests.names) if self.tests.is_run else None
        verdict = self.tests.verdict([outputs[:wanted] for outputs in results], self.tolerance)
        count = len(self.tests.trials)
        where = f"{'on' if self.device.target else 'in'} {self.device.name}"
        why = self.tests.why_it_may_fail
        findings = [Finding("mismatch", f"{where}, {how}", why=why) for _, how in verdict.failures]
        if self.tests.is_run:
            report = Report(findings, calls=count)
        elif self.device.target or findings:
            report = Report(findings)
        else:
            report = Report(
                [_NEAR_TIES] * verdict.has_near_ties, errors=verdict.errors, trials=count
            )
        return replace(verdict, report=report, summary=f"error {verdict.worst:.2g}")


@dataclass(frozen=True)
class Steady(Requirement):
    """Other inputs run in between, because stale memory holds what the last run left there."""

    tests: TestSet
    tolerance: float
    times: int
    must_match: bool  # quantised files have goals of their own
    activity = "Repeating on"

    @staticmethod
    def on_any_threads(
        here: Device, tests: TestSet, tolerance: float, times: int, must_match: bool
    ) -> list["Steady"]:
        devices = (replace(here, name=name, threads=count) for name, count in _THREADS.items())
        return [Steady(device, tests, tolerance, times, must_match) for device in devices if times]

    def cases(self) -> Sequence[Trial]:
        example, others = self.tests.trials[0], self.tests.trials[1:] or self.tests.trials
        return [x for turn in range(self.times) for x in (example, others[turn % len(others)])][:-1]

    def judge(self, results: Results) -> Verdict:
        outputs, where = list(results), self.device.name
        changes = map(largest_change, zip(*outputs[::2], strict=True))
        findings = [
            Finding(
                "unstable",
                f"on {where}, {name} changes by {change:.2g} of its scale in {self.times} runs",
                "error" if change > self.tolerance else "warning",
            )
            for name, change in zip(self.tests.names, changes, strict=True)
            if change
        ]
        if self.must_match and not findings:
            failures = self.tests.only(self.cases()).verdict(outputs, self.tolerance).failures
            findings = [Finding("mismatch", f"in ncnn on {where}, {how}") for _, how in failures]
        return Verdict(report=Report(findings, repeats=self.times))


@dataclass(frozen=True)
class Timed(Requirement):
    """It only measures."""

    example: Trial
    nets: Sequence[Net]
    activity, is_timed = "Timing each layer in", True

    def cases(self) -> Sequence[Trial]:
        return [self.example]

    def judge(self, results: Results) -> Verdict:
        times = [
            LayerTime(x.name, x.kind, x.origin.module, x.origin.work, seconds[x.name])
            for net, seconds in zip(self.nets, results.layer_seconds, strict=True)
            for x in net
            if x.name in seconds
        ]
        return Verdict(report=Report(profile=times))


def matching(
    sets: Sequence[TestSet], devices: Sequence[Device], tolerances: Tolerances
) -> list[Matches]:
    """A run of calls is made only on the first device."""
    pairs = [(device, x) for device in devices for x in sets if x is sets[0] or not x.is_run]
    pairs += [(devices[0], x) for x in sets[1:] if x.is_run]
    return [Matches.on(device, tests, tolerances) for device, tests in pairs]


def largest_change(runs: Sequence[np.ndarray]) -> float:
    return max(error_between(runs[0].ravel(), run.ravel()) for run in runs)
