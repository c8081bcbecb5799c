"""Judges the Python branches and numbers that depended on input values, and that capture froze."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from patcher.capture.capture import Captured
from patcher.capture.model_recorder import Frozen
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.graph.claims import broken_claim
from patcher.graph.evaluate import evaluate, values_of
from patcher.graph.ir import family_of, type_of
from patcher.graph.operators import READ_VALUES
from patcher.interface.assumptions import Assumption
from patcher.report.findings import Finding, merge_repeats
from patcher.sources.subject import Subject, shapes_of
from patcher.verify.in_torch import reproduces
from patcher.verify.trials import FreshTrials, Trial, as_arrays

aten = torch.ops.aten

_SELECTIONS = {aten.index, aten.masked_select, aten.nonzero, aten.nonzero_numpy, aten.where}
_EXTRA_DRAWS = 8
# Both sides run the same PyTorch kernels here, so a harmless branch differs by rounding at most.
_TOLERANCE = 1e-5


def judge_frozen(
    subject: Subject, captured: Captured, trials: Sequence[Trial], fresh: FreshTrials
) -> tuple[list[Finding], list[Assumption]]:
    """A value that no probe changes is assumed to stay, as is one that only extremes make matter.

    One that changes to no effect, as a shortcut does, need not stay.
    """
    live = set(captured.program.live_nodes())
    # An operator whose sized-by-values result reaches an output is reported as unsupported.
    frozen = [item for item in captured.frozen if not (item.is_shape and item.node in live)]
    if not frozen:
        return [], []
    probes = [trial.inputs for trial in trials] + list(_probes(trials[0].inputs, fresh))
    harmful: dict[int, object] = {}
    steady = dict(enumerate(frozen))
    for inputs in probes:
        changed = _changed(captured, frozen, inputs)
        steady = {place: item for place, item in steady.items() if place not in changed}
        if changed.keys() - harmful.keys() and _matters(subject, captured, inputs):
            harmful = changed | harmful
    # No guard can check these sizes, so each must be seen to change, and to no effect.
    unguarded = {i for i, x in steady.items() if not _can_be_guarded(x)}
    steady = {place: item for place, item in steady.items() if place not in unguarded}
    if unsteady := set(range(len(frozen))) - steady.keys() - harmful.keys():
        usual = {place for trial in trials for place in _changed(captured, frozen, trial.inputs)}
        for inputs in _extremes(trials[0].inputs):
            changed = _changed(captured, frozen, inputs)
            if changed.keys() & steady.keys():  # which a guard refuses anyway
                continue
            unguarded -= changed.keys()
            if (suspects := unsteady & changed.keys()) and _matters(subject, captured, inputs):
                # A guard would refuse ordinary inputs if they take the other way too.
                harmful |= {place: changed[place] for place in suspects & usual}
                steady |= {place: frozen[place] for place in suspects - usual}
    unguarded |= {i for i, x in steady.items() if not _can_be_guarded(x)}
    findings = merge_repeats(
        _harmful(item, harmful.get(place))
        if place in {*harmful, *unguarded}
        else _harmless(item, len(probes))
        for place, item in enumerate(frozen)
    )
    return findings, [
        _count_assumption(item, captured, trials[0].inputs) if item.is_shape else _assumption(item)
        for place, item in steady.items()
        if place not in unguarded
    ]


def _can_be_guarded(item: Frozen) -> bool:
    return not item.is_shape or family_of(item.node) in _SELECTIONS


def _assumption(item: Frozen) -> Assumption:
    family, node = family_of(item.node), item.node
    operands = node.all_input_nodes if family in READ_VALUES else [node]

    def is_broken(*values: Tensor) -> Tensor:
        if family in (aten.equal, aten.allclose):
            compare: Callable[..., Tensor] = torch.eq if family is aten.equal else torch.isclose
            return compare(values[0], values[-1], *node.args[2:]).all() != item.value
        if isinstance(item.value, bool):
            return values[0].bool() != item.value
        frozen = torch.tensor(item.value, dtype=values[0].dtype)
        return (
            ~torch.isclose(values[0], frozen) if frozen.is_floating_point() else values[0] != frozen
        )

    return Assumption(f"{_what(item)} stays {_short(item.value)}", item.origin, operands, is_broken)


def _count_assumption(item: Frozen, captured: Captured, example: list[Tensor]) -> Assumption:
    """A size that follows values is that of a selection: by a mask, or by what is not zero."""
    operands = item.node.all_input_nodes
    mask = next((x for x in operands if type_of(x).dtype == torch.bool), operands[0])
    count = int(evaluate(captured.program, example, [mask])[0].count_nonzero())
    claim = f"a size stays {_short(item.value)}"
    return Assumption(claim, item.origin, [mask], lambda x: x.bool().sum() != count)


def _probes(example: list[Tensor], fresh: FreshTrials) -> Iterator[list[Tensor]]:
    """Random draws seldom flip `x.mean() > 0` or `mask.all()`, so these lean on each input."""
    for _ in range(_EXTRA_DRAWS):
        yield fresh.draw_inputs(shapes_of(example))
    for index, x in enumerate(example):
        if x.is_floating_point():
            reach = 2 * x.nan_to_num(0, 0, 0).abs().max().clamp(min=0.5)
            variants = [-x, x.abs(), -x.abs(), x * 10, x / 10, x + reach, x - reach]
        else:
            variants = [torch.full_like(x, bound.item()) for bound in (x.min(), x.max())]
        for variant in variants:
            yield [*example[:index], variant, *example[index + 1 :]]


def _extremes(example: list[Tensor]) -> Iterator[list[Tensor]]:
    for index, x in enumerate(example):
        factors = (0, 1e-4, 1e4, -1e4) if x.is_floating_point() else (100,)
        for factor in () if x.dtype == torch.bool or ((x == 0) | (x == 1)).all() else factors:
            yield [*example[:index], x * factor, *example[index + 1 :]]


def _changed(captured: Captured, frozen: list[Frozen], inputs: list[Tensor]) -> dict[int, object]:
    """By place in `frozen`, the values that these inputs would have given instead."""
    readings = {}
    wanted = {item.node for item in frozen}
    # The run stops where a frozen size no longer fits, or the inputs leave the model's domain.
    with suppress(Exception):
        for node, value in values_of(captured.program, inputs, wanted):
            readings[node] = value
    now = {
        i: item.read(readings[item.node]) for i, item in enumerate(frozen) if item.node in readings
    }
    return {i: value for i, value in now.items() if repr(value) != repr(frozen[i].value)}


def _matters(subject: Subject, captured: Captured, inputs: list[Tensor]) -> bool:
    try:
        if broken_claim(captured.program, inputs):
            return False
        with rolled_back(subject.root):
            expected = as_arrays(run_reference(subject, inputs))
    except Exception:  # the branch was a check of the inputs
        return False
    return not reproduces(captured.program, inputs, expected, _TOLERANCE)


def _what(item: Frozen) -> str:
    if item.is_shape:
        return "a size"
    if item.is_about_count:
        return "a condition on a size"
    return "a branch" if isinstance(item.value, bool) else "a Python value"


def _short(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _harmful(item: Frozen, other: object) -> Finding:
    """`other` is None where no input changed it, but no guard could tell if one did."""
    elsewhere = "may differ" if other is None else _short(other)
    return Finding(
        "frozen-value",
        f"{_what(item)} depends on the input values, and the graph can hold only the example's",
        origin=item.origin,
        why=f"it is {_short(item.value)} for the example and {elsewhere} for other inputs, "
        "which then get a wrong result",
        next="keep the value a tensor, with torch.where for a branch, or add a module patch",
    )


def _harmless(item: Frozen, probes: int) -> Finding:
    return Finding(
        "frozen-value",
        f"{_what(item)} depends on the input values, and was frozen",
        "warning",
        item.origin,
        why=f"it is fixed at {_short(item.value)}, which changed no result "
        f"on {probes} sets of inputs",
    )
