"""The one proof: it runs written files on a device, and gives evidence for their digest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import ClassVar

from patcher.bundle.files import Files, new_folder
from patcher.devices.arrays import write_arrays
from patcher.devices.device import Device, Results
from patcher.report.progress import step
from patcher.report.summary import Report, TargetResult
from patcher.verify.test_set import Verdict
from patcher.verify.trials import Trial


@dataclass(frozen=True)
class Requirement(ABC):
    """Something that the files must do on a device."""

    device: Device
    activity: ClassVar[str] = "Verifying in"
    method: ClassVar[str] = "run on"  # in a target's result
    is_timed: ClassVar[bool] = False

    @property
    def is_raw(self) -> bool:
        """If not, the cases go through the loader's guards, state and counts, in turn."""
        return True

    @abstractmethod
    def cases(self) -> Sequence[Trial | Path]: ...

    @abstractmethod
    def judge(self, results: Results) -> Verdict: ...


@dataclass(frozen=True)
class Evidence:
    digest: str
    requirement: Requirement
    verdict: Verdict


@dataclass(frozen=True)
class Workspace:
    """The scratch folder and the CPU of one export, with the results of the latest files."""

    folder: Path
    here: Device
    # Each keeps its trial, whose id could otherwise pass to another.
    _inputs: dict[int, tuple[Trial, Path]] = field(default_factory=dict)
    _results: dict[str, dict[tuple[Device, Path], Path]] = field(default_factory=dict)

    def evidence(self, files: Files, requirement: Requirement) -> Evidence:
        digest, device = files.digest, requirement.device
        cases = [x if isinstance(x, Path) else self._stored(x) for x in requirement.cases()]
        if requirement.is_timed or not requirement.is_raw or len(set(cases)) < len(cases):
            results = device.results(files, cases, requirement.is_raw, requirement.is_timed)
            return Evidence(digest, requirement, requirement.judge(results))
        if digest not in self._results:
            self._results.clear()
        known = self._results.setdefault(digest, {})
        if new := [case for case in cases if (device, case) not in known]:
            known |= zip(((device, x) for x in new), device.results(files, new).paths, strict=True)
        results = Results([known[device, case] for case in cases])
        return Evidence(digest, requirement, requirement.judge(results))

    def _stored(self, trial: Trial) -> Path:
        if id(trial) not in self._inputs:
            path = write_arrays(new_folder(self.folder) / "inputs", trial.arrays)
            self._inputs[id(trial)] = trial, path
        return self._inputs[id(trial)][1]


def prove(
    files: Files, requirements: Iterable[Requirement], workspace: Workspace
) -> list[Evidence]:
    """It stops at a mismatch on this CPU, after which no device would tell anything new."""
    found = []
    for requirement in requirements:
        step(f"{requirement.activity} {requirement.device.name}")
        found.append(evidence := workspace.evidence(files, requirement))
        if evidence.verdict.failures and not requirement.device.target:
            break
    return found


def target_results(evidence: Iterable[Evidence]) -> Report:
    """A line for each target, over all its devices."""

    def heading(each: Evidence) -> tuple[str, str]:
        device = each.requirement.device
        return device.target, f"{each.requirement.method} {device.place}"

    def line(each: Evidence) -> str:
        return f"{each.verdict.summary} on {each.requirement.device.name}"

    shown = (x for x in evidence if x.requirement.device.target and x.verdict.summary)
    groups = groupby(shown, heading)
    return Report(targets=[TargetResult(*key, ", ".join(map(line, x))) for key, x in groups])
