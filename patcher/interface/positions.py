"""Indices that are made from sizes alone, and the sizes at which they pass the end of a table.

PyTorch refuses such a position, and ncnn would read zeros.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from patcher.graph.evaluate import evaluate
from patcher.graph.host_calls import ON_HOST
from patcher.graph.ir import Program, ancestors, leaves, type_of
from patcher.graph.sizes import Binding, expression_of, is_fixed, substitute
from patcher.graph.types import SYMBOLIC
from patcher.toolchain.shown_sizes import dynamic_sizes
from patcher.verify.trials import shapes_at

aten = torch.ops.aten

_LARGEST_PROBE = 1 << 22  # elements in any tensor that is computed to find a bound


@dataclass(frozen=True)
class Lookup:
    program: Program
    index: Node
    length: int

    def fits(self, binding: Binding) -> bool:
        return self._last(binding) < self.length

    def as_condition(self, bindings: Sequence[Binding]) -> sympy.Basic | None:
        """For a last position that follows several sizes at once, as after `cat([a, b])`."""
        nodes = ancestors(self.program.graph, [self.index])
        numbers = [x for node in nodes for x in leaves(node.args) if isinstance(x, SYMBOLIC)]
        formulas = dynamic_sizes(self.program, nodes)
        formulas += [self.program.sizes.current(expression_of(x)) for x in numbers]
        symbols = sorted({s for formula in formulas for s in formula.free_symbols}, key=str)
        if len(symbols) < 2:
            return None
        base = dict(bindings[0])
        # Buckets of relative positions follow the sizes at first, but never leave their table.
        if 0 <= self._last(base | {s: base[s] + self.length for s in symbols}) < self.length:
            return None
        grown = [base | {s: base[s] + step} for s in symbols for step in (1, 5)]
        probes = [*bindings, *grown]
        lasts = [self._last(binding) for binding in probes]
        if not all(map(math.isfinite, lasts)):
            return None
        slopes = (int(last - lasts[0]) for last in lasts[len(bindings) :: 2])
        linear = sum(slope * symbol for slope, symbol in zip(slopes, symbols, strict=True))
        for formula in (sympy.sympify(linear), *formulas):
            pairs = zip(lasts, probes, strict=True)
            offset, *others = {int(last) - substitute(formula, at) for last, at in pairs}
            if not others and len(formula.free_symbols) > 1:
                return sympy.Le(formula, self.length - 1 - offset)
        return None

    def _last(self, binding: Binding) -> float:
        program = self.program
        types = leaves([type_of(node) for node in ancestors(program.graph, [self.index])])
        if max(math.prod(program.sizes.resolve(t.shape, binding)) for t in types) > _LARGEST_PROBE:
            return -math.inf
        inputs = [torch.empty(shape, device="meta") for shape in shapes_at(program, binding)]
        try:
            return float(evaluate(program, inputs, [self.index])[0].max())
        except (IndexError, RuntimeError):
            return math.inf


def lookups_by_position(program: Program) -> Iterator[Lookup]:
    for node in program.live_nodes():
        arguments: Any = node.args
        if node.target is aten.embedding.default:
            pairs = [(arguments[1], 0)]
        elif node.target in (aten.index_select.default, aten.gather.default):
            pairs = [(arguments[2], arguments[1])]
        elif node.target is aten.index.Tensor:
            pairs = [(index, dim) for dim, index in enumerate(arguments[1]) if index is not None]
        else:
            continue
        for index, dim in pairs:
            length = type_of(arguments[0]).shape[dim]
            sources = ancestors(program.graph, [index])
            is_data = any(x.op == "placeholder" or x.meta.get(ON_HOST) for x in sources)
            if is_fixed(length) and not is_data:
                yield Lookup(program, index, length)
