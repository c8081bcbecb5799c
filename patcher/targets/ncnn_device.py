"""What the targets that run ncnn's files have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from patcher.diagnose.divergence import Divergence, Step
from patcher.diagnose.locating import at_divergence, device_divergence
from patcher.report.findings import Finding, Origin
from patcher.report.summary import Report, TargetResult
from patcher.targets.target import Target
from patcher.toolchain.ncnn_runner import Backend
from patcher.verify.runs import Requirement, Runs
from patcher.verify.test_set import TestSet


@dataclass(frozen=True)
class Device:
    name: str  # as in "run on NAME"
    modes: Sequence[Backend]
    most_trials: int | None = None


@dataclass(frozen=True)
class NoDevice:
    why: str
    advice: str = ""


class NcnnDevice(Target, ABC):
    takes_ncnn_files = True

    @abstractmethod
    def find_device(self) -> Device | NoDevice: ...

    @cached_property
    def _device(self) -> Device | NoDevice:
        return self.find_device()

    def requirements(self, tests: TestSet) -> list[Requirement]:
        if isinstance(device := self._device, NoDevice):
            return []
        tests = tests.smallest(device.most_trials) if device.most_trials else tests
        return [
            Requirement(mode, tests, self.spec.tolerance_for(self.spec.fp16 or mode.uses_fp16))
            for mode in device.modes
        ]

    def check_files(
        self, runs: Runs, tests: TestSet, origin_of: Callable[[str], Origin], report: Report
    ) -> None:
        if isinstance(device := self._device, NoDevice):
            report.targets.append(TargetResult(self.name, "not run", device.why))
            message = f"{device.why}, so nothing ran for {self.name}"
            report.findings.append(Finding("not-run", message, "warning", next=device.advice))
            return
        errors = []
        for requirement in self.requirements(tests):
            mode = requirement.backend
            self.spec.on_step(f"Verifying on {mode.name}")
            verdict = runs.verdict(requirement)
            errors.append(f"{mode.name} {verdict.worst:.2g}")
            for trial, how in verdict.failures[:1]:
                layer, before, after = device_divergence(
                    runs.runner(), runs.runner(mode), trial, requirement.tolerance
                )
                advice = f"`convert --target {self.name}` keeps such layers in fp32, if that helps"
                finding = Finding("mismatch", f"on {mode.name}, {how}", stage="ncnn", next=advice)
                divergence = Divergence(Step.of(layer), origin_of(layer.name), before, after)
                report.findings.append(at_divergence(finding, divergence))
        summary = f"errors: {', '.join(errors)}"
        report.targets.append(TargetResult(self.name, f"run on {device.name}", summary))
