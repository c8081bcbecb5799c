"""Finds runs of values that each follow from the one before by the same affine operations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from patcher.graph.ir import Program, constant_of, family_of, type_of
from patcher.graph.sizes import same_sizes
from patcher.graph.types import TensorType
from patcher.scans.linear import MOST_STEPS

aten = torch.ops.aten

LEAST_STEPS = MOST_STEPS + 2  # a shorter loop is what a scan would make of it
SUMS = {aten.add, aten.sub, aten.rsub, aten.addcmul, aten.lerp, aten.where}
AFFINE = SUMS | {aten.mul, aten.div, aten.neg, aten.reshape}
_DEEPEST_STEP = 6

Path = tuple[tuple[Any, int], ...]  # each call on the way back, and which operand leads on


@dataclass(frozen=True)
class Chain:
    before: Node
    states: list[Node]


def find_chains(program: Program) -> list[list[Chain]]:
    """For each run, longest first, the ways to read it. Whether it is linear is not yet known."""
    runs: dict[tuple[Node, Path], list[Node]] = {}  # by the last state
    for node in program.live_nodes():
        if family_of(node) in SUMS and _holds_state(node):
            for path, earlier in _ways_back(node, node, ()):
                runs[node, path] = runs.pop((earlier, path), [earlier])
                runs[node, path].append(node)
    long = [(path, run) for (_, path), run in runs.items() if len(run) >= LEAST_STEPS]
    long.sort(key=lambda found: (-len(found[1]), len(found[0])))
    return [list(_readings(path, run)) for path, run in long]


def _holds_state(node: Node) -> bool:
    dtype = type_of(node).dtype if isinstance(type_of(node), TensorType) else torch.bool
    return dtype.is_floating_point or dtype.is_complex


def _ways_back(state: Node, node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    for place, operand in enumerate(node.args):
        if isinstance(operand, Node) and family_of(operand) in AFFINE:
            longer = (*path, (node.target, place))
            is_alike = operand.target is state.target
            if is_alike and same_sizes(type_of(operand).shape, type_of(state).shape):
                yield longer, operand
            if len(longer) < _DEEPEST_STEP:
                yield from _ways_back(state, operand, longer)


def _readings(path: Path, run: list[Node]) -> Iterator[Chain]:
    """The first step is often like no other, because its state is a constant."""
    node: Any = run[0]
    for target, place in path:
        node = node.args[place] if isinstance(node, Node) and node.target is target else None
    if isinstance(node, Node) and constant_of(run[0]) is None:
        yield Chain(node, run)
    yield Chain(run[0], run[1:])
    yield Chain(run[1], run[2:])
