"""The stage that looks past a branch on sizes, such as "pad if odd", that no example took."""

from collections.abc import Iterator
from contextlib import suppress

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.errors import ExportError
from patcher.interface.size_conditions import size_findings
from patcher.report.progress import step
from patcher.sources.spec import CaptureOptions
from patcher.sources.subject import Subject
from patcher.verify.size_picker import excluded_sizes
from patcher.verify.trials import FreshTrials, Trial

_MOST_ADDED = 3
_MOST_TRIED = 3  # of the excluded sizes; mostly the model rejects them too


def widened(
    subject: Subject, captured: Captured, examples: list[Trial], options: CaptureOptions
) -> tuple[Subject, Captured, list[Trial]]:
    """With further examples at sizes that the graph excluded, and a graph that is right for all.

    Where there is no such graph, the sizes stay excluded.
    """
    for _ in range(_MOST_ADDED):
        fresh = FreshTrials(subject, captured.program, examples[0])
        excluded = excluded_sizes(captured.program, subject.examples)[:_MOST_TRIED]
        if not (trial := next(filter(None, map(fresh.at_sizes, excluded)), None)):
            break
        step("Capturing at sizes that take another branch")
        wider, trials = subject.with_example(trial.inputs), [*examples, trial]
        graphs = _graphs(wider, captured, options)
        if not (right := next((g for g in graphs if _holds(wider, g, trials)), None)):
            break
        subject, captured, examples = wider, right, trials
    return subject, captured, examples


def _graphs(subject: Subject, known: Captured, options: CaptureOptions) -> Iterator[Captured]:
    """A branch that does some work, if only none of it, mostly serves the other side too."""
    yield known
    with suppress(ExportError):
        yield capture_all_sizes(subject, options.disable, at=subject.examples[-1])


def _holds(subject: Subject, captured: Captured, trials: list[Trial]) -> bool:
    """If so, the conditions that the trials break are dropped."""
    sizes = captured.program.sizes
    conditions = sizes.conditions
    if findings := size_findings(subject, captured.program, trials):
        sizes.conditions = conditions
    return not findings
