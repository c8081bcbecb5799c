"""Holds the trials, and passes or fails any results for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from patcher.errors import ExportError
from patcher.report.findings import Finding
from patcher.report.summary import OutputError
from patcher.verify.compare import Results, worst_by_output
from patcher.verify.locating import Route, located
from patcher.verify.trials import Trial


@dataclass(frozen=True)
class Verdict:
    errors: list[OutputError]
    failures: list[tuple[Trial, str]]  # for each output that fails, where first and how


@dataclass(frozen=True)
class Judge:
    names: list[str]
    trials: list[Trial]

    @property
    def inputs(self) -> list[list]:
        return [trial.inputs for trial in self.trials]

    def verdict(
        self, results: Sequence[Results], tolerance: float, trials: Sequence[Trial] = ()
    ) -> Verdict:
        trials, known = trials or self.trials, [trial.expected for trial in self.trials]
        expected = [trial.expected for trial in trials]
        rows = list(worst_by_output(self.names, expected, results, tolerance, known))
        failures = [
            (trials[place], f"on {trials[place].label}, {error.name} {how}")
            for error, place, how in rows
            if place is not None
        ]
        return Verdict([error for error, _, _ in rows], failures)

    def require_match(
        self, results: Sequence[Results], tolerance: float, runner: str, route: Route
    ) -> list[OutputError]:
        """Each output's worst error. If any is too large, the first such one is located."""
        verdict = self.verdict(results, tolerance)
        if not verdict.failures:
            return verdict.errors
        first, *others = (Finding("mismatch", f"in {runner}, {how}") for _, how in verdict.failures)
        trial = verdict.failures[0][0]

        def agrees(actual: Results) -> bool:
            return not self.verdict([actual], tolerance, [trial]).failures

        raise ExportError([located(first, route, trial, agrees, tolerance), *others])
