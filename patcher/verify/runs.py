"""ncnn files, with what they gave wherever they were asked to run."""

from dataclasses import dataclass, field

import numpy as np

from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import Backend, NcnnRunner
from patcher.verify.test_set import TestSet, Verdict
from patcher.verify.trials import Trial


@dataclass(frozen=True)
class Requirement:
    """That the files pass these tests on this back end."""

    backend: Backend
    tests: TestSet
    tolerance: float


@dataclass(frozen=True)
class Runs:
    """The files never change, so a back end runs them once, however many stages ask."""

    files: NcnnFiles
    timeout: float
    # By back end and trial. Each keeps its trial, whose id could otherwise pass to another.
    _results: dict[tuple[Backend, int], tuple[Trial, list[np.ndarray]]] = field(
        default_factory=dict
    )

    def runner(self, backend: Backend | None = None) -> NcnnRunner:
        return NcnnRunner(self.files, self.timeout, backend or Backend())

    def verdict(self, requirement: Requirement) -> Verdict:
        backend, tests = requirement.backend, requirement.tests
        if new := [trial for trial in tests.trials if (backend, id(trial)) not in self._results]:
            results = self.runner(backend).run([trial.arrays for trial in new])
            self._results.update({(backend, id(x[0])): x for x in zip(new, results, strict=True)})
        found = [self._results[backend, id(trial)][1] for trial in tests.trials]
        return tests.verdict(found, requirement.tolerance)
