"""Tells the manifest and the net which blobs the loader looks after."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from patcher.capture.carried_state import CarriedState
from patcher.errors import UsageError, nearest_hint
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import same_sizes
from patcher.interface.assumptions import input_ranges
from patcher.interface.describe import note_blobs
from patcher.net.net import Net
from patcher.net.precision import constant_in_fp32
from patcher.runtime.manifest import STATE
from patcher.sources.extras import Extra
from patcher.sources.subject import Subject


def fed_back(
    pairs: Mapping[str, str], inputs: list[str], outputs: list[str], program: Program
) -> dict[int, int]:
    """By their places, the inputs that the user calls state, each with its output."""
    places = {}
    for source, result in pairs.items():
        for role, name, known in (("input", source, inputs), ("output", result, outputs)):
            if name not in known:
                hint = nearest_hint(name, known) or f"; it has {', '.join(known)}"
                raise UsageError(f"state: the model has no {role} {name!r}{hint}")
        places[inputs.index(source)] = outputs.index(result)
        before = type_of(program.inputs[inputs.index(source)])
        after = type_of(program.outputs[outputs.index(result)])
        if not same_sizes(before.shape, after.shape):
            raise UsageError(
                f"state: {result} is {list(after.shape)}, so it cannot be the next "
                f"{source}, which is {list(before.shape)}"
            )
    if len(places) == len(inputs) and places:
        raise UsageError("state: at least one input must be left for the caller")
    return places


def mark_roles(
    captured: Program, subject: Subject, state: Mapping[int, int], names: list[str]
) -> None:
    """`names` are those of the outputs."""
    inputs = _roles(len(captured.inputs), subject.extra_inputs)
    outputs = _roles(len(captured.outputs), subject.extra_outputs)
    for source, result in state.items():
        inputs[source] |= {"role": STATE, "about": names[result]}
        outputs[result] |= {"role": STATE}
    for node, valid in input_ranges(captured).items():
        inputs[captured.inputs.index(node)]["range"] = list(valid)
    for name in set(subject.optional).intersection(subject.names):
        inputs[subject.names.index(name)]["is_optional"] = True
    for place in initial_states(subject):
        inputs[place]["initial"] = _initial_blob(place)
    note_blobs(captured, inputs, outputs)


def with_initial_states(net: Net, subject: Subject) -> Net:
    """As constants that nothing reads, so that the files need no companion."""
    initial = initial_states(subject).items()
    return Net((*net.layers, *(constant_in_fp32(_initial_blob(i), x) for i, x in initial)))


def _roles(count: int, extras: list[Extra]) -> list[dict[str, Any]]:
    own: list[dict[str, Any]] = [{} for _ in range(count - len(extras))]
    return own + [{"role": extra.role, "about": extra.about or None} for extra in extras]


def _initial_blob(place: int) -> str:
    return f"initial_in{place}"


def initial_states(subject: Subject) -> dict[int, np.ndarray]:
    """By the input's place, those that are not zeros."""
    return {
        subject.names.index(extra.name): cell.initial.float().numpy()
        for state in subject.extensions
        if isinstance(state, CarriedState)
        for extra, cell in zip(state.inputs, state.cells, strict=True)
        if cell.initial is not None
    }
