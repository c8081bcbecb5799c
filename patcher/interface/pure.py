"""The stage that captures a model as a pure function, of fixed sizes: state, noise and counts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from patcher.capture.capture import Captured, capture
from patcher.capture.carried_state import CarriedState, Cell, find_state
from patcher.capture.dynamic import capture_all_sizes
from patcher.capture.noise import find_noise
from patcher.errors import ExportError
from patcher.graph.evaluate import evaluate
from patcher.graph.ir import Program, ancestors, constant_of, family_of, origin_of, type_of
from patcher.graph.operators import is_random
from patcher.lowering.passes import lower
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.sources.extras import Padding
from patcher.sources.spec import CaptureOptions
from patcher.sources.subject import ForeignModel, Subject, shapes_of

aten = torch.ops.aten

# A value that keeps less than this share of a change to it holds at most 1,000 calls' rounding.
_FADES, _NUDGE = 0.999, 1 / 64


def capture_pure(subject: Subject, options: CaptureOptions) -> tuple[Subject, Captured]:
    """Most models are pure already, and are captured once."""
    if isinstance(subject.function, ForeignModel):
        subject = subject.function.fitted(subject)
    captured = capture_all_sizes(subject, options.disable)
    if not subject.bounds and _needs_counts(captured):
        step("Bounding the sizes that follow values")
        subject = subject.counted(options.max_count)
        captured = capture_all_sizes(subject, options.disable)
    pure = subject
    if not set(_draws(captured.program)).isdisjoint(captured.program.live_nodes()):
        step("Finding the noise")
        pure = _with_noise(pure, captured.program, options)
    if captured.changes_model:
        step("Finding the state")
        pure = _with_state(pure, options)
    captured = captured if pure is subject else capture_all_sizes(pure, options.disable)
    return _with_counts(pure, captured), captured


def _needs_counts(captured: Captured) -> bool:
    """An integer that Python reads is otherwise tried frozen first. The noise would fix it."""
    selects = any(node.meta.get("sized_by_values") for node in captured.program.live_nodes())
    reads_integer = any(type(item.value) is int for item in captured.frozen)
    return selects or (reads_integer and bool(_draws(captured.program)))


def _with_counts(subject: Subject, captured: Captured) -> Subject:
    """They are added to the graph's outputs too."""
    program, outputs = captured.program, captured.program.outputs
    if not (shapes := {place: type_of(outputs[place]).shape for place in captured.real_shapes}):
        return subject
    program.graph.output_node().args = ([*outputs, *captured.real_shapes.values()],)
    return subject.extended(Padding(program.sizes, shapes, len(outputs)))


def _draws(program: Program) -> list[Node]:
    calls = (node for node in program.graph.nodes if family_of(node))
    return [node for node in calls if is_random(node.target, node.args)]


def _with_noise(subject: Subject, program: Program, options: CaptureOptions) -> Subject:
    bindings = [program.sizes.bind(shapes_of(example)) for example in subject.examples]
    padded = {
        number: [program.sizes.resolve(type_of(node).shape, binding) for binding in bindings]
        for number, node in enumerate(_draws(program))
        if any(user.meta.get("has_padding") for user in node.users)
    }
    noise = find_noise(subject, padded)
    trial = subject.extended(noise, [source.examples for source in noise.sources.values()])
    program = capture(trial, trial.examples[0], options.disable).program
    live, inputs = set(ancestors(program.graph, program.outputs)), program.inputs
    drawn = enumerate(inputs[len(subject.names) :])
    noise = noise.only({place for place, node in drawn if not _vanishes(node, live)})
    return subject.extended(noise, [source.examples for source in noise.sources.values()])


def _vanishes(node: Node, live: set[Node]) -> bool:
    """Whether it reaches the outputs, if at all, only times a constant zero."""

    def is_zero(operand: object) -> bool:
        value = constant_of(operand) if isinstance(operand, Node) else operand
        return value is not None and not torch.as_tensor(value).any()

    return all(
        (family_of(user) is aten.mul and any(map(is_zero, user.args)))
        or (
            family_of(user) in (aten.alias, aten.mul, aten.clone, aten.to) and _vanishes(user, live)
        )
        for user in node.users
        if user in live or user.op == "output"
    )


def _with_state(subject: Subject, options: CaptureOptions) -> Subject:
    def extended(state: CarriedState) -> Subject:
        return subject.extended(state, [cell.examples for cell in state.cells])

    if not (state := find_state(subject)).cells:
        return subject
    trial = extended(state)
    captured = capture(trial, trial.examples[0], options.disable)
    branches = [item.node for item in captured.frozen]
    in_branches = _cells_behind(captured.program, branches, len(state.cells))
    needed = _needed_cells(captured.program, state, in_branches)
    if needed and not (lowering := lower(captured.program, options.disable)).findings:
        needed = _needed_cells(lowering.program, state, in_branches)  # it drops what is overwritten
    cells = [
        _without_drift(cell, place - len(state.cells), captured.program, trial.examples[0])
        for place, cell in enumerate(state.cells)
        if place in needed
    ]
    state = replace(state, cells=cells)
    if growing := [cell.name for cell in state.cells if cell.grows]:
        message = f"{', '.join(growing)} is carried from call to call, and changes its shape"
        advice = "keep a window of fixed size, or pass it in as an input and return it"
        raise ExportError([Finding("state", message, next=advice)])
    return extended(state) if state.cells else subject


def _without_drift(cell: Cell, place: int, program: Program, example: list[Tensor]) -> Cell:
    """Rounding to float32 adds up in a value that no call lets fade. `place` is from the end."""
    if not cell.is_double or cell.grows:
        return cell
    before, after = program.inputs[place], program.outputs[place]
    update = after
    while family_of(update) in (aten.clone, aten.alias):
        update = update.all_input_nodes[0]
    sign = {aten.add: 1, aten.sub: -1}.get(family_of(update))
    if sign and cell.start is not None and update.all_input_nodes == [before]:
        return cell.as_clock(sign * next(x for x in update.args if isinstance(x, int | float)))
    nudged = [*example]
    nudged[place] = example[place] + (nudge := _NUDGE * (example[place].abs() + 1))
    usual, moved = (evaluate(program, inputs, [after])[0] for inputs in (example, nudged))
    if ((moved - usual).abs() < _FADES * nudge).all():
        return cell
    message = f"{cell.name} adds up from call to call in 64 bits, and would drift in ncnn's 32"
    advice = "count the calls in an int and compute it from that, or keep it in a float32 tensor"
    raise ExportError([Finding("state", message, origin=origin_of(update), next=advice)])


def _needed_cells(program: Program, state: CarriedState, known: set[int]) -> set[int]:
    """Those that an output reads, now or on a later call, less those that settle to constants."""
    count = len(state.cells)
    own_inputs, updates = set(program.inputs[:-count]), program.outputs[-count:]

    def with_sources(cells: set[int]) -> set[int]:
        wider = cells | _cells_behind(program, [updates[i] for i in cells], count)
        return cells if wider == cells else with_sources(wider)

    def settles(cell: int) -> bool:
        sources = with_sources({cell})
        behind = ancestors(program.graph, [updates[i] for i in sources])
        return own_inputs.isdisjoint(behind) and all(state.cells[i].is_steady for i in sources)

    read = with_sources(known | _cells_behind(program, program.outputs[:-count], count))
    return {cell for cell in read if not settles(cell)}


def _cells_behind(program: Program, nodes: Sequence[Node], count: int) -> set[int]:
    behind = set(ancestors(program.graph, nodes))
    return {place for place, node in enumerate(program.inputs[-count:]) if node in behind}
