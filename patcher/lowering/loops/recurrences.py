"""Replaces each linear chain with a scan, and what gathers its read-outs with one call."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import Unsupported
from patcher.graph.ir import Program, constant_of, family_of, origin_of, type_of
from patcher.graph.recorder import Args, Kwargs
from patcher.graph.sizes import is_fixed, same_sizes
from patcher.lowering.loops.affine import AffineSteps
from patcher.lowering.loops.chains import LEAST_STEPS, SUMS, Chain, find_chains
from patcher.lowering.loops.plain import PlainSteps
from patcher.lowering.loops.stacking import Stacker, aligned
from patcher.lowering.rewriter import Rewriter
from patcher.scans.linear import linear_scan

aten = torch.ops.aten

NAME = "linear_recurrence"
WHY = "an unrolled loop has layers for every step"

# Besides a rule's own refusal, what torch.vmap raises for a call that it cannot batch.
_CANNOT_STACK = (Unsupported, RuntimeError, ValueError)


def replace_recurrences(program: Program) -> tuple[Program, int]:
    """The new program, and how many loops became scans."""
    places = Counter(origin_of(n) for n in program.live_nodes() if family_of(n) in SUMS)
    is_sized_by_values = any("sized_by_values" in node.meta for node in program.live_nodes())
    if max(places.values(), default=0) < LEAST_STEPS - 1 or is_sized_by_values:
        return program, 0
    scans = _Scans(PlainSteps(program).run())
    replaced = scans.run() if scans.chains else program
    return (replaced, scans.count) if scans.count else (program, 0)


class _Scans(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.chains: dict[Node, list[Chain]] = {}  # by the first state
        for chain in (chain for readings in find_chains(program) for chain in readings):
            self.chains.setdefault(chain.states[0], []).append(chain)
        self.count = 0
        self._stacker = Stacker(self._value_of)
        self._copies: dict[Node, Any] = {}
        self._steps: dict[Node, tuple[Node, int]] = {}  # a state's scan, and its place there
        self._follow_scan: set[Node] = set()

    def visit(self, node: Node, args: Args, kwargs: Kwargs) -> Any:
        for chain in self.chains.get(node, ()):
            if self._steps.keys().isdisjoint(chain.states):
                with suppress(*_CANNOT_STACK), self:
                    self._scan(chain)
        copy = None
        if node in self._steps:
            scan, place = self._steps[node]
            copy = self.record(aten.select.int, (scan, 0, place), {}, type_of(node))
        elif self._follow_scan.intersection(node.all_input_nodes):
            with suppress(*_CANNOT_STACK), self:
                copy = self._gathered(node)
        if node in self._steps or self._follow_scan.intersection(node.all_input_nodes):
            self._follow_scan.add(node)
        self._copies[node] = copy or super().visit(node, args, kwargs)
        return self._copies[node]

    def _value_of(self, node: Node) -> Tensor:
        if (value := constant_of(node)) is not None:
            return value
        if node not in self._copies:
            raise Unsupported("it is computed after the loop has begun")
        return self.tensors(self._copies[node])

    def _scan(self, chain: Chain) -> None:
        state, count = type_of(chain.states[0]), len(chain.states)
        rank = len(state.shape)
        a, b = (
            aligned(x if isinstance(x, Tensor) else torch.tensor([x]), rank).to(state.dtype)
            for x in AffineSteps(chain, self._stacker).coefficients()
        )
        if len(b) == 1 and len(a) == 1:
            raise Unsupported("nothing is fed in, so it is an iteration and not a scan")
        a = a if a[0].numel() == 1 else a.expand(len(a), *state.shape)
        b, initial = b.expand(count, *state.shape), self._value_of(chain.before)
        is_zero = constant_of(chain.before) is not None and not initial.any()
        first = None if is_zero else initial.expand(state.shape).reshape(1, 1, 1, -1)
        states = linear_scan(a.reshape(1, 1, len(a), -1), b.reshape(1, 1, count, -1), first)
        states = states.reshape(count, *state.shape)
        self._stacker.add_scan(chain.states, states)
        self._steps |= {node: (self.node(states), i) for i, node in enumerate(chain.states)}
        self.count += 1

    def _gathered(self, node: Any) -> Node | None:
        """A `stack`, a `cat` or the last of a run of writes, made from all the steps at once."""
        if family_of(node) in (aten.stack, aten.cat) and len(node.args[0]) >= LEAST_STEPS:
            items, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
            dim %= len(type_of(node).shape)
            if not all(same_sizes(type_of(x).shape, type_of(items[0]).shape) for x in items):
                return None
            result = self._all_steps(items).movedim(0, dim).reshape(type_of(node).shape)
        elif _is_write(node) and not all(_is_write(user, node) for user in node.users):
            buffer, dim, written = node, node.args[2], dict[int, Node]()
            while _is_write(buffer) and buffer.args[2] == dim:
                written.setdefault(buffer.args[3], buffer.args[1])
                buffer = buffer.args[0]
            first, end = min(written), max(written) + 1
            if len(written) < LEAST_STEPS or len(written) != end - first:
                return None
            steps = self._all_steps([written[index] for index in range(first, end)]).movedim(0, dim)
            result = self._value_of(buffer).slice_scatter(steps, dim, first, end)
        else:
            return None
        return self.node(result.to(type_of(node).dtype))

    def _all_steps(self, items: list[Node]) -> Tensor:
        return self._stacker.stack(items).expand(len(items), *type_of(items[-1]).shape)


def _is_write(node: Node, to: Node | None = None) -> bool:
    is_write = node.target is aten.select_scatter.default and is_fixed(node.args[3])
    return is_write and to in (None, node.args[0])
