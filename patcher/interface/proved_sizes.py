"""Tiny sizes take other paths in ncnn, so the valid range starts where it is proved."""

from bisect import bisect_left
from collections.abc import Callable

from patcher.errors import ExportError
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import Binding
from patcher.interface.preparing import Prepared
from patcher.interface.size_conditions import ValidSizes
from patcher.sources.subject import shapes_of
from patcher.verify.test_set import TestSet, Verdict
from patcher.verify.trials import Trial

_SMALL_SIZES, _MOST_SEARCHED = 4, 1 << 14


def proved_sizes(
    valid: ValidSizes, prepared: Prepared, verdict_on: Callable[[TestSet], Verdict]
) -> ValidSizes:
    if not valid.ranges:
        return valid
    bindings = [prepared.captured.sizes.bind(shapes_of(x)) for x in prepared.tests.inputs]
    proved: Binding = {s: min(binding[s] for binding in bindings) for s in valid.ranges}
    rungs, lowest = [], valid.lowest(proved, _SMALL_SIZES)
    if lowest and not prepared.fresh.at_sizes(lowest[-1]):
        lowest = _lowest_for_the_model(valid.lowest(proved, _MOST_SEARCHED), prepared)
    for number, sizes in enumerate(lowest):
        alone = [{**proved, s: sizes[s]} for s in sizes if number == 0 and len(sizes) > 1]
        others = [prepared.fresh.at_sizes(each) for each in alone if valid.allows(each)]
        if trial := prepared.fresh.at_sizes(sizes):
            rungs.append((sizes, [trial, *filter(None, others)]))

    def passes(trials: list[Trial]) -> bool:
        try:
            failures = verdict_on(prepared.tests.only(trials)).failures
        except ExportError:  # ncnn crashed or hung
            return False
        return not failures and all(_has_its_shapes(prepared.captured, x) for x in trials)

    for start, (sizes, _) in enumerate(rungs):
        if passes([trial for _, trials in rungs[start:] for trial in trials]):
            return valid.starting_at(sizes)
    return valid.starting_at(proved)


def _lowest_for_the_model(rising: list[Binding], prepared: Prepared) -> list[Binding]:
    """It may need more than the graph knows of, as a reflection needs more than its width."""
    first = bisect_left(rising, True, key=lambda sizes: bool(prepared.fresh.at_sizes(sizes)))
    return rising[:_SMALL_SIZES][:first] + rising[first : first + _SMALL_SIZES]


def _has_its_shapes(program: Program, trial: Trial) -> bool:
    """A comparison overlooks axes of size 1, and the loader would not give the model's."""
    binding = program.sizes.bind(shapes_of(trial.inputs))
    pairs = zip(program.outputs, trial.expected, strict=False)
    return all(program.sizes.resolve(type_of(node).shape, binding) == x.shape for node, x in pairs)
