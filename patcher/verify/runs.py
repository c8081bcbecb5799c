"""ncnn files, with what they gave wherever they were asked to run."""

from dataclasses import dataclass, field

import numpy as np

from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import Backend, NcnnRunner
from patcher.verify.test_set import TestSet, Verdict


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
    _results: dict[Backend, list[list[np.ndarray]]] = field(default_factory=dict)

    def runner(self, backend: Backend | None = None) -> NcnnRunner:
        return NcnnRunner(self.files, self.timeout, backend or Backend())

    def verdict(self, requirement: Requirement) -> Verdict:
        backend, tests = requirement.backend, requirement.tests
        if backend not in self._results:
            self._results[backend] = self.runner(backend).run([t.arrays for t in tests.trials])
        return tests.verdict(self._results[backend], requirement.tolerance)
