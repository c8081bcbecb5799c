"""Inputs with the model's answers, which pass or fail any runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from patcher.report.summary import OutputError, Report
from patcher.verify.compare import Results, compare_all, typical_scales, worst_by_output
from patcher.verify.spectra import by_spectrum
from patcher.verify.trials import Trial


@dataclass(frozen=True)
class Verdict:
    errors: list[OutputError] = field(default_factory=list)
    failures: Sequence[tuple[Trial, str]] = ()  # for each output that fails, where first and how
    has_near_ties: bool = False  # which went the other way, and were forgiven
    hardest: Trial | None = None  # that fails by the most
    report: Report = field(default_factory=Report)
    summary: str = ""  # for a target's result

    @property
    def worst(self) -> float:
        return max(output.error for output in self.errors)


@dataclass(frozen=True)
class TestSet:
    names: list[str]
    trials: list[Trial]
    scales_from: Sequence[Trial] = ()  # if not from `trials`
    floats_may_jump: bool = True  # with a near-tie, as the rows that a topk picks do
    is_run: bool = False  # of calls, in which the loader carries the state
    why_it_may_fail: str = ""

    @property
    def inputs(self) -> list[list]:
        return [trial.inputs for trial in self.trials]

    def verdict(self, results: Sequence[Results], tolerance: float) -> Verdict:
        """`results` has the outputs for each trial."""
        known = self.scales_from or self.trials
        floors = typical_scales(len(self.names), [trial.expected for trial in known])
        judge = next((trial.judge for trial in known if trial.judge), None)
        judged = [
            judge.differences(
                trial.inputs, trial.expected, actual, tolerance, floors, self.floats_may_jump
            )
            if judge
            else (compare_all(trial.expected, actual, tolerance, floors), False)
            for trial, actual in zip(self.trials, results, strict=True)
        ]
        for trial, actual, (found, _) in zip(self.trials, results, judged, strict=True):
            for n in (n for n in trial.sounds if n < len(actual)):
                found[n] = by_spectrum(found[n], trial.expected[n], actual[n], trial.sounds[n])
        rows = list(worst_by_output(self.names, [differences for differences, _ in judged]))
        failures = [
            (self.trials[place], f"on {self.trials[place].label}, {error.name} {how}")
            for error, place, how in rows
            if place is not None
        ]
        missed = [max((x.error for x in found if not x.passes), default=-1) for found, _ in judged]
        hardest = self.trials[missed.index(max(missed))] if failures else None
        errors = [error for error, _, _ in rows]
        return Verdict(errors, failures, any(tied for _, tied in judged), hardest)

    def work_out_scales(self) -> None:
        """The judge keeps them, so a verdict's longest part can be done at an idle moment."""
        self.verdict([trial.expected for trial in self.trials], 1)

    def only(self, trials: Sequence[Trial]) -> "TestSet":
        """These trials, judged as they would be among the others."""
        return replace(self, trials=list(trials), scales_from=self.scales_from or self.trials)

    def smallest(self, count: int) -> "TestSet":
        """For a runner that is too slow for them all."""
        by_size = sorted(self.trials, key=lambda trial: sum(x.numel() for x in trial.inputs))
        return self.only(by_size[:count])
