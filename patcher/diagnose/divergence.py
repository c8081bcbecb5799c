"""Finds the first step of a graph that leaves the reference, and the model's call behind it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from posixpath import commonpath
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.fx import Node

from patcher.diagnose.matching import Matches, match, node_values
from patcher.graph.ir import Program, ancestors, constant_of, origin_of, type_of
from patcher.graph.views import KEEP_ORDER
from patcher.net.layers import Layer
from patcher.report.findings import Origin
from patcher.verify.distance import error_between

Item = TypeVar("Item", bound=Hashable)

_JUMP = 10  # how many times the error before it a faulty step's error is
_MOVE_ELEMENTS = {"Concat", "Crop", "Flip", "Padding", "Permute", "Reshape", "Slice", "Tile"}
_FOLDED_AWAY = {op.__name__ for op in KEEP_ORDER} | {"clone", "dropout", "getitem", "to"}


@dataclass(frozen=True)
class Step:
    """An ncnn layer, or a node of a graph, with the keys of the values that it reads and writes."""

    name: str
    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    @staticmethod
    def of(layer: Layer) -> "Step":
        return Step(layer.name, layer.kind, layer.inputs, layer.outputs)


@dataclass(frozen=True)
class Divergence:
    step: Step
    origin: Origin
    before: float
    after: float
    expected: np.ndarray | None = None  # what the step should have written


@dataclass(frozen=True)
class Run:
    """What the graph under test computed."""

    steps: Sequence[Step]
    values: Mapping[Hashable, np.ndarray]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    stores: Callable[[Tensor], bool] = lambda weight: False  # whether it has these very weights


def run_of(program: Program, inputs: Sequence[Tensor]) -> Run:
    steps = [Step(n.name, str(n.target), n.all_input_nodes, [n]) for n in program.live_nodes()]
    values: dict[Hashable, np.ndarray] = dict(node_values(program, inputs))
    return Run(steps, values, program.inputs, program.outputs)


def first_divergence(
    run: Run, references: Sequence[Program], inputs: Sequence[Tensor], tolerance: float
) -> Divergence | None:
    """Compares with whichever of `references` has most in common with the run."""
    candidates = [(match(run.values, node_values(p, inputs)), p) for p in references]
    matches, reference = min(
        candidates, key=lambda pair: sum(e > tolerance for e, _ in pair[0].by_value.values())
    )
    errors = {key: error for key, (error, _) in matches.by_value.items()}
    if not (step := _first_above(run, errors, tolerance)):
        return None
    # An error may grow over several steps before it passes the tolerance, so look back for a jump.
    limit = tolerance
    for lower in (tolerance / 4, tolerance / 16, tolerance / 64):
        if _error_after(step, errors) > _JUMP * _error_before(step, errors):
            break
        earlier = _first_above(run, errors, lower) or step
        if _error_after(earlier, errors) > _JUMP * _error_before(earlier, errors):
            step, limit = earlier, lower
    nodes = _counterparts(step, run, reference, matches, limit)
    nearest = matches.by_value.get(step.outputs[0], (np.inf, []))[1]
    wanted = next(iter([*nearest, *nodes]), None)
    expected = next((values for n, values in node_values(reference, inputs) if n is wanted), None)
    actual = run.values.get(step.outputs[0], np.zeros(0))
    if expected is None or expected.size != actual.size:
        after, expected = _error_after(step, errors), None
    else:
        after = _error_after(step, errors) if nearest else error_between(expected, actual)
    return Divergence(step, _common_origin(nodes), _error_before(step, errors), after, expected)


def _common_origin(nodes: Sequence[Node]) -> Origin:
    """A fused layer, such as attention, does the work of several modules: so name their parent."""
    origins = [origin_of(node) for node in nodes] or [Origin()]
    if len({origin.module for origin in origins}) == 1:
        return origins[0]
    parent = commonpath([origin.module.replace(".", "/") for origin in origins])
    return replace(origins[0], module=parent.replace("/", "."), module_type="")


def _error_before(step: Step, errors: Mapping[Hashable, float]) -> float:
    return max((e for key in step.inputs if (e := errors.get(key, np.inf)) < np.inf), default=0)


def _error_after(step: Step, errors: Mapping[Hashable, float]) -> float:
    return max(errors.get(key, np.inf) for key in step.outputs)


def _first_above(run: Run, errors: Mapping[Hashable, float], limit: float) -> Step | None:
    writers = {key: step for step in run.steps for key in step.outputs}
    varying = set(run.inputs)
    for step in run.steps:
        varying.update(step.outputs if varying.intersection(step.inputs) else ())
    # A value with no counterpart, such as a step in making a mask, is right if what it feeds is.
    right = {key for key in writers if errors.get(key, np.inf) <= limit}
    for step in reversed(run.steps):
        if not right.isdisjoint(step.outputs):
            right.update(key for key in step.inputs if errors.get(key, np.inf) == np.inf)
            right.update(step.outputs if step.kind == "Split" else ())
    first = _sources(
        [key for key in writers if key in varying and key not in right],
        run.outputs,
        lambda key: writers[key].inputs,
    )
    # A value that resembles one of the reference's is wrong. Another may just have no counterpart.
    return writers[max(first, key=lambda key: errors.get(key, np.inf) < np.inf)] if first else None


def _sources(
    wrong: Sequence[Item], outputs: Iterable[Item], reads: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    """Where the trails of wrong values that reach an output begin, the longest trail first.

    A value with no counterpart also counts as wrong, but its trail ends at the next right one.
    """
    trail = dict.fromkeys(set(outputs).intersection(wrong), 0)
    members, starts = set(wrong), []
    for item in reversed(wrong):
        if item in trail:
            earlier = members.intersection(reads(item))
            trail |= {other: max(trail.get(other, 0), trail[item] + 1) for other in earlier}
            starts += [] if earlier else [item]
    return sorted(starts, key=trail.__getitem__)[::-1]


def _counterparts(
    step: Step, run: Run, reference: Program, matches: Matches, limit: float
) -> list[Node]:
    """The first calls that nothing in the run confirms, of those that read what `step` reads."""
    read = {node for key in step.inputs for node in matches.by_value.get(key, (0, []))[1]}
    wrong = []
    right = {n for n in reference.live_nodes() if matches.by_node.get(n, np.inf) <= limit}
    for node in reference.live_nodes():
        operands = [x for x in node.all_input_nodes if constant_of(x) is None]
        if operands and right.issuperset(operands) and _may_be_fused(node, step):
            right.add(node)
            read.update([node] if read.intersection(operands) else [])
        elif operands and node not in right:
            wrong.append(node)
    starts = _sources(wrong, reference.outputs, lambda node: node.all_input_nodes)
    sizes = {run.values[key].size for key in step.outputs if key in run.values}

    alike = [node for key in step.outputs for node in matches.by_value.get(key, (0, []))[1]]
    lead_there = set(ancestors(reference.graph, alike))

    def fit(node: Node) -> tuple[bool, ...]:
        reads_the_same = not read.isdisjoint(node.all_input_nodes)
        weights = [x for x in map(constant_of, node.all_input_nodes) if x is not None]
        is_stored = bool(weights) and all(map(run.stores, weights))
        return reads_the_same, node in lead_there, _size(node) in sizes, not is_stored

    best = max(map(fit, starts), default=(False,))
    return [node for node in starts if fit(node) == best][: None if best[0] else 1]


def _may_be_fused(node: Node, step: Step) -> bool:
    """Whether pnnx may have made the node part of the next layer, so that it has no blob."""
    target: Any = node.target
    name = getattr(target, "overloadpacket", target).__name__
    is_view = getattr(target, "is_view", False) or name in ("pad", "constant_pad_nd")
    return name in _FOLDED_AWAY or (is_view and step.kind not in _MOVE_ELEMENTS)


def _size(node: Node) -> int | None:
    shape = getattr(type_of(node), "shape", ())
    return int(np.prod(shape)) if all(isinstance(size, int) for size in shape) else None
