"""Writes each step of a chain as a * state + b, for all steps at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import Unsupported
from patcher.graph.ir import family_of, type_of
from patcher.graph.sizes import is_one
from patcher.lowering.loops.chains import AFFINE, Chain
from patcher.lowering.loops.stacking import Stacker, aligned

aten = torch.ops.aten

Affine = tuple[Any, Any]  # a and b, each a stack of steps or a number


class AffineSteps:
    """Raises `Unsupported` unless the steps are linear in the state."""

    def __init__(self, chain: Chain, stacker: Stacker) -> None:
        self._stacker, self._states = stacker, chain.states
        self._previous = [chain.before, *chain.states[:-1]]
        self._shape = type_of(chain.states[0]).shape
        self._follow_state = _descendants([chain.states[0]])

    def coefficients(self) -> Affine:
        return self._combine(self._states)

    def _of(self, items: Sequence[Any]) -> Affine:
        if all(item is state for item, state in zip(items, self._previous, strict=True)):
            return 1, 0
        if any(isinstance(item, Node) and item in self._follow_state for item in items):
            return self._combine(items)
        return 0, aligned(self._stacker.stack(items), len(self._shape))

    def _combine(self, nodes: Sequence[Any]) -> Affine:
        first = nodes[0]
        call = isinstance(first, Node) and (first.target, len(first.args), first.kwargs)
        alike = all(
            isinstance(n, Node) and (n.target, len(n.args), n.kwargs) == call for n in nodes
        )
        family = alike and family_of(first)
        if family not in AFFINE or first.kwargs.get("rounding_mode"):
            raise Unsupported("it is not linear")
        columns = list(zip(*(node.args for node in nodes), strict=True))
        if family is aten.reshape:
            return self._reshaped(nodes, self._of(columns[0]))
        x, *rest = map(self._of, columns)
        factor = 0, first.kwargs.get("alpha", first.kwargs.get("value", 1))
        if family is aten.neg:
            return _times(x, (0, -1))
        if family is aten.mul:
            return _times(x, rest[0])
        if family is aten.div:
            return _times(x, (0, 1 / _free(rest[0])))
        if family is aten.addcmul:
            return _plus(x, _times(_times(*rest), factor))
        if family is aten.lerp:
            return _plus(_times(x, (0, 1 - _free(rest[1]))), _times(*rest))
        if family is aten.where:
            a, b = (torch.where(_free(x), *sides) for sides in zip(*rest, strict=True))
            return a, b
        x, y = (rest[0], x) if family is aten.rsub else (x, rest[0])
        y = _times(y, rest[1] if len(rest) > 1 else factor)
        return _plus(x, y if family is aten.add else _times(y, (0, -1)))

    def _reshaped(self, nodes: Sequence[Node], operand: Affine) -> Affine:
        """Only axes of size 1 may come and go, and only where no coefficient has met them yet."""
        shapes = (type_of(node).shape for node in (nodes[0], nodes[0].all_input_nodes[0]))
        after, before = ([size for size in shape if not is_one(size)] for shape in shapes)
        if after != before or any(isinstance(part, Tensor) for part in operand):
            raise Unsupported("it moves the state's elements")
        return operand


def _descendants(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    while nodes:
        new = [user for user in nodes.pop().users if user not in found]
        found.update(new)
        nodes += new
    return found


def _is_zero(x: Any) -> bool:
    return not isinstance(x, Tensor) and x == 0


def _free(x: Affine) -> Any:
    if not _is_zero(x[0]):
        raise Unsupported("it is not linear")
    return x[1]


def _plus(x: Affine, y: Affine) -> Affine:
    a, b = (q if _is_zero(p) else p if _is_zero(q) else p + q for p, q in zip(x, y, strict=True))
    return a, b


def _times(x: Affine, y: Affine) -> Affine:
    x, factor = (y, x[1]) if _is_zero(x[0]) else (x, _free(y))
    a, b = (0 if _is_zero(part) else part * factor for part in x)
    return a, b
