"""A run of calls, in which each side carries its own state."""

from collections.abc import Mapping

import torch

from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.runtime.manifest import COUNT, STATE
from patcher.sources.subject import Subject, shapes_of
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial, as_arrays

_FEWEST_CALLS, _MOST_CALLS = 8, 48


def run_of_calls(subject: Subject, tests: TestSet, fed_back: Mapping[int, int]) -> TestSet | None:
    """Its trials have no state among their inputs, and only the model's own outputs.

    `fed_back` has the model's own inputs that are state, each with its output, by their places.
    """
    model, example = subject.without(STATE).without(COUNT), subject.examples[0]
    states = [subject.names.index(x.name) for x in subject.extra_inputs if x.role == STATE]
    if not (states or fed_back):
        return None
    longest = max(max(example[i].shape, default=1) for i in (*states, *fed_back))
    own = len(tests.names) - len(subject.extra_outputs)
    carried, trials = {i: torch.zeros_like(example[i]) for i in fed_back}, []
    known = [
        trial.inputs for trial in tests.trials if shapes_of(trial.inputs) == shapes_of(example)
    ]
    with rolled_back(subject.root):
        for number in range(min(max(_FEWEST_CALLS, longest + 2), _MOST_CALLS)):
            given = [x for i, x in enumerate(known[number % len(known)]) if i not in states]
            expected = as_arrays(
                run_reference(model, [carried.get(i, x) for i, x in enumerate(given)])
            )
            carried = {i: torch.from_numpy(expected[output]) for i, output in fed_back.items()}
            inputs = [x for i, x in enumerate(given) if i not in fed_back]
            trials.append(Trial(f"call {number + 1} of a run", inputs, expected[:own]))
    why = "each call matches by itself, so the state drifts, or does not start as zeros"
    return TestSet(tests.names[:own], trials, is_run=True, why_it_may_fail=why)
