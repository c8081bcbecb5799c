"""Computes what a loop does at every step with one call, over a new first axis."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import Unsupported
from patcher.graph.ir import constant_of, family_of, leaves, type_of
from patcher.graph.types import TensorType
from patcher.lowering.rewriter import fingerprint
from patcher.torch_private import pytree

aten = torch.ops.aten

_MOST_PIECES = 4  # the first and the last step may differ from the rest
_TAKE_NUMBERS = {aten.add, aten.sub, aten.mul, aten.div}


class Stacker:
    """A result has one entry for each step, or a single one if they are all the same."""

    def __init__(self, value_of: Callable[[Node], Tensor]) -> None:
        self._value_of = value_of
        self._states: dict[Node, tuple[Node, int]] = {}
        self._scans: dict[Node, Tensor] = {}

    def add_scan(self, states: Sequence[Node], stacked: Tensor) -> None:
        self._scans[states[0]] = stacked
        self._states |= {state: (states[0], index) for index, state in enumerate(states)}

    def stack(self, items: Sequence[Any]) -> Any:
        """Raises `Unsupported` if the steps are not alike."""
        first = items[0]
        if isinstance(first, Node) and not isinstance(type_of(first), TensorType):
            raise Unsupported("it has several results")
        if all(item is first or (not isinstance(item, Node) and item == first) for item in items):
            return self._value_of(first).unsqueeze(0) if isinstance(first, Node) else first
        if all(isinstance(item, int | float) for item in items):
            return torch.tensor(items)
        if not all(isinstance(item, Node) for item in items):
            raise Unsupported("its steps differ")
        pieces = [list(piece) for _, piece in groupby(items, self._kind)]
        if len(pieces) == 1:
            return self._alike(items)
        if len(pieces) > _MOST_PIECES:
            raise Unsupported("its steps differ")
        stacks = [(self.stack(piece), len(piece)) for piece in pieces]
        shape = torch.broadcast_shapes(*(x.shape[1:] for x, _ in stacks))
        return torch.cat([aligned(x, len(shape)).expand(count, *shape) for x, count in stacks])

    def _kind(self, node: Node) -> Any:
        if node in self._states:
            return self._states[node][0]
        if node.target is aten.select.int and not self._is_of_a_step(node):
            return node.args[:2]
        shapes = fingerprint([getattr(t, "shape", ()) for t in leaves(type_of(node))], str)
        return constant_of(node) is not None or node.target, shapes

    def _is_of_a_step(self, node: Node) -> bool:
        """Whether a `select` is inside the loop's body, and not the one that picks the step."""
        source = node.all_input_nodes[0]
        return sum(user.target is aten.select.int for user in source.users) < _MOST_PIECES * 2

    def _alike(self, nodes: Sequence[Node]) -> Tensor:
        first: Any = nodes[0]
        if first in self._states:
            return _picked(self._scans[self._states[first][0]], [self._states[n][1] for n in nodes])
        if constant_of(first) is not None:
            return torch.stack([self._value_of(node) for node in nodes])
        if first.target is aten.select.int and not self._is_of_a_step(first):
            steps = self._value_of(first.args[0]).movedim(first.args[1], 0)
            return _picked(steps, [node.args[2] for node in nodes])
        if first.op != "call_function":
            raise Unsupported("its steps are separate inputs")
        return self._mapped(nodes)

    def _mapped(self, nodes: Sequence[Node]) -> Any:
        op: Any = nodes[0].target
        calls, specs = zip(*(pytree.tree_flatten((n.args, n.kwargs)) for n in nodes), strict=True)
        if any(spec != specs[0] for spec in specs):
            raise Unsupported("its steps differ")
        operands = [self._operand(nodes[0], column) for column in zip(*calls, strict=True)]
        axes = [0 if isinstance(x, Tensor) and len(x) > 1 else None for x in operands]
        pairs = zip(operands, axes, strict=True)
        operands = [x[0] if axis is None and isinstance(x, Tensor) else x for x, axis in pairs]

        def call(*flat: Any) -> Any:
            args, kwargs = specs[0].unflatten(flat)
            return op(*args, **kwargs)

        return torch.vmap(call, tuple(axes))(*operands)

    def _operand(self, node: Node, column: Sequence[Any]) -> Any:
        stacked = self.stack(column)
        if isinstance(stacked, Tensor) and len(stacked) > 1:
            is_number = not isinstance(column[0], Node)
            if is_number and family_of(node) not in _TAKE_NUMBERS:
                raise Unsupported("its steps differ")
            # Layers with weights of their own run faster than one batched product.
            is_weight = not is_number and constant_of(column[0]) is not None
            if is_weight and math.prod(stacked.shape[1:]) > math.prod(type_of(node).shape):
                raise Unsupported("each step has its own weights")
        return stacked


def aligned(x: Any, rank: int) -> Any:
    """Steps of `rank` axes each, so that they broadcast as they did in the loop."""
    if not isinstance(x, Tensor):
        return x
    return x.reshape(x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:])


def _picked(steps: Tensor, indices: Sequence[Any]) -> Tensor:
    strides = {after - before for before, after in pairwise(indices)} or {1}
    if len(strides) > 1 or 0 in strides:
        return steps.index_select(0, torch.tensor(indices))
    stride = strides.pop()
    picked = steps[min(indices) : max(indices) + 1 : abs(stride)]
    return picked if stride > 0 else picked.flip(0)
