"""Judges what the graph assumed about dynamic sizes, and works out the sizes it is valid for."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from patcher.graph.evaluate import evaluate
from patcher.graph.ir import Program, ancestors, leaves, type_of
from patcher.graph.sizes import Binding, SizeAssumption, Sizes, is_fixed, substitute
from patcher.report.findings import Finding
from patcher.sources.spec import FP32_TOLERANCE
from patcher.sources.subject import Subject, shapes_of
from patcher.toolchain.shown_sizes import dynamic_sizes
from patcher.verify.in_torch import reproduces
from patcher.verify.trials import Trial, shapes_at

aten = torch.ops.aten

Inputs = Sequence[Sequence[torch.Tensor]]

_LARGEST_SIZE = 1 << 24  # beyond which positions are no longer exact in float32
_LARGEST_PROBE = 1 << 22  # elements in any tensor that is computed to find a bound


@dataclass(frozen=True)
class ValidSizes:
    ranges: dict[sympy.Symbol, tuple[int, int | None]]
    conditions: list[sympy.Basic]  # those that the bounds do not cover

    def smallest(self, limit: Binding) -> dict[sympy.Symbol, int]:
        """The lowest sizes that meet every condition, or else `limit`, which is known to."""
        for step in range(max(limit.values())):
            binding = {s: min(least + step, limit[s]) for s, (least, _) in self.ranges.items()}
            if all(substitute(condition, binding) for condition in self.conditions):
                return binding
        return {symbol: limit[symbol] for symbol in self.ranges}

    def starting_at(self, lowest: Binding) -> "ValidSizes":
        ranges = {symbol: (lowest[symbol], most) for symbol, (_, most) in self.ranges.items()}
        return ValidSizes(ranges, self.conditions)


def size_findings(subject: Subject, program: Program, examples: Sequence[Trial]) -> list[Finding]:
    """A condition that an example breaks is dropped if the graph gets that example right anyway."""
    sizes = program.sizes
    for trial in examples:
        broken = sizes.violated(sizes.bind(shapes_of(trial.inputs)))
        fatal = [
            c
            for c in broken
            if isinstance(c.expression, sympy.Eq) and sizes.current(c.expression) == sympy.true
        ]
        if broken and (
            fatal or not reproduces(program, trial.inputs, trial.expected, FP32_TOLERANCE)
        ):
            return [_fixed_size(subject, sizes, condition) for condition in fatal or broken]
        sizes.conditions = [c for c in sizes.conditions if c not in broken]
    return []


def _fixed_size(subject: Subject, sizes: Sizes, condition: SizeAssumption) -> Finding:
    names = {
        symbol: sympy.Symbol(f"{subject.names[index]}.shape[{axis}]")
        for (index, axis), symbol in sizes.symbols.items()
    }
    assumed = condition.expression.xreplace(names)
    text = f"{assumed.lhs} {assumed.rel_op} {assumed.rhs}" if assumed.is_Relational else assumed
    return Finding(
        "fixed-size",
        "a size that differs between the examples cannot stay dynamic",
        origin=condition.origin,
        why=f"the graph holds only while {text}",
        next="use the size in tensor operations, not in a Python loop or branch, "
        "or convert one fixed shape",
    )


def valid_sizes(
    captured: Program, lowered: Program, verified: Inputs, shown_to_pnnx: Inputs = ()
) -> ValidSizes:
    """Each bound is found with the other sizes as they are in a verified trial."""
    sizes = captured.sizes
    bindings = [sizes.bind(shapes_of(inputs)) for inputs in verified]
    free = [s for s in dict.fromkeys(sizes.symbols.values()) if sizes.current(s) == s]
    assumed = [sizes.current(condition.expression) for condition in sizes.conditions]
    assumed += [sympy.Ge(size, 1) for size in dynamic_sizes(lowered, lowered.live_nodes())]
    assumed += _never_varied(lowered, bindings + [sizes.bind(shapes_of(x)) for x in shown_to_pnnx])
    assumed = [c for c in dict.fromkeys(assumed) if c.free_symbols]
    bounds = [c for c in assumed if len(c.free_symbols) == 1 and _is_monotonic(c)]
    lookups = list(_lookups_by_position(captured))

    def bounds_of(symbol: sympy.Symbol) -> tuple[int, int | None]:
        def holds(size: int) -> bool:
            return all(substitute(c, {symbol: size}) for c in bounds if c.has(symbol))

        def in_tables(size: int) -> bool:
            return all(_fits(captured, *lookup, bindings[0] | {symbol: size}) for lookup in lookups)

        seen = [binding[symbol] for binding in bindings]
        least = 1 + bisect_left(range(1, min(seen)), True, key=holds)
        return least, _last_true(max(seen), lambda size: holds(size) and in_tables(size))

    return ValidSizes({s: bounds_of(s) for s in free}, [c for c in assumed if c not in bounds])


def _last_true(start: int, holds: Callable[[int], bool]) -> int | None:
    end = start
    while holds(end):
        if end >= _LARGEST_SIZE:
            return None
        start, end = end, min(2 * end, _LARGEST_SIZE)
    return start + bisect_left(range(start + 1, end), True, key=lambda size: not holds(size))


def _is_monotonic(condition: sympy.Basic) -> bool:
    parts = condition.args if isinstance(condition, sympy.And) else [condition]
    is_periodic = any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(condition))
    return not is_periodic and all(
        getattr(p, "rel_op", "") in ("<", "<=", ">", ">=") for p in parts
    )


def _never_varied(program: Program, bindings: Sequence[Binding]) -> Iterator[sympy.Basic]:
    """pnnx writes a number into a reshape for a size that it saw no other value of."""
    reshapes = [node for node in program.live_nodes() if node.target is aten.reshape.default]
    for size in dynamic_sizes(program, reshapes):
        value, *others = {substitute(size, binding) for binding in bindings}
        if not others:
            yield sympy.Eq(size, value)


def _lookups_by_position(program: Program) -> Iterator[tuple[Node, int]]:
    """Indices made from sizes alone, with the fixed length that each one indexes.

    PyTorch refuses a position past the end of a table, and ncnn would read zeros.
    """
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
            if is_fixed(length) and not any(source.op == "placeholder" for source in sources):
                yield index, length


def _fits(program: Program, index: Node, length: int, binding: Binding) -> bool:
    types = leaves([type_of(node) for node in ancestors(program.graph, [index])])
    if max(math.prod(program.sizes.resolve(t.shape, binding)) for t in types) > _LARGEST_PROBE:
        return True
    inputs = [torch.empty(shape, device="meta") for shape in shapes_at(program, binding)]
    try:
        return bool(evaluate(program, inputs, [index])[0].max() < length)
    except (IndexError, RuntimeError):
        return False
