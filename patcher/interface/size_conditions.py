"""Judges what the graph assumed about dynamic sizes, and works out the sizes it is valid for."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import sympy
import torch

from patcher.graph.evaluate import values_of
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import Binding, SizeAssumption, Sizes, as_test, substitute
from patcher.interface.plain_conditions import plain_conditions
from patcher.interface.positions import lookups_by_position
from patcher.report.findings import Finding
from patcher.sources.spec import FP32_TOLERANCE
from patcher.sources.subject import Subject, shapes_of
from patcher.toolchain.shown_sizes import dynamic_sizes
from patcher.verify.in_torch import reproduces
from patcher.verify.trials import Trial

aten = torch.ops.aten

Inputs = Sequence[Sequence[torch.Tensor]]

_LARGEST_SIZE = 1 << 24  # beyond which positions are no longer exact in float32


@dataclass(frozen=True)
class ValidSizes:
    ranges: dict[sympy.Symbol, tuple[int, int | None]]
    conditions: list[sympy.Basic]  # those that the bounds do not cover

    def lowest(self, limit: Binding, count: int) -> list[Binding]:
        """The first few sizes that meet every condition, rising towards `limit`, which does."""
        holds = as_test(self.conditions, list(self.ranges))
        rising = (
            {s: min(least + step, limit[s]) for s, (least, _) in self.ranges.items()}
            for step in range(max(limit[s] - least for s, (least, _) in self.ranges.items()))
        )
        return list(islice((sizes for sizes in rising if holds(*sizes.values())), count))

    def allows(self, binding: Binding) -> bool:
        return all(substitute(condition, binding) for condition in self.conditions)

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
            fatal
            or not reproduces(program, trial.inputs, trial.expected, FP32_TOLERANCE)
            or not _shapes_hold(program, trial.inputs)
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


def _shapes_hold(program: Program, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether every tensor has the shape that the graph says. A result may be right by luck."""
    binding = program.sizes.bind(shapes_of(inputs))
    values = values_of(program, program.cast_inputs(inputs), set(program.live_nodes()))
    return all(
        program.sizes.resolve(type_of(node).shape, binding) == value.shape
        for node, value in values
        if isinstance(value, torch.Tensor) and node.op == "call_function"
    )


def valid_sizes(captured: Program, lowered: Program, verified: Inputs) -> ValidSizes:
    """Each bound is found with the other sizes as they are in a verified trial."""
    sizes = captured.sizes
    if not sizes.free_symbols:
        return ValidSizes({}, [])
    bindings = [sizes.bind(shapes_of(inputs)) for inputs in verified]
    assumed = [sizes.current(condition.expression) for condition in sizes.conditions]
    lengths = dynamic_sizes(lowered, lowered.live_nodes())
    assumed += [sympy.Ge(factor, 1) for size in lengths for factor in _factors(size)]
    joint = {lookup: lookup.as_condition(bindings) for lookup in lookups_by_position(captured)}
    assumed += [condition for condition in joint.values() if condition is not None]
    assumed = [c for c in dict.fromkeys(assumed) if c.free_symbols]
    bounds = [c for c in assumed if len(c.free_symbols) == 1 and _is_monotonic(c)]
    lookups = [lookup for lookup, condition in joint.items() if condition is None]

    def bounds_of(symbol: sympy.Symbol) -> tuple[int, int | None]:
        def holds(size: int) -> bool:
            return all(substitute(c, {symbol: size}) for c in bounds if c.has(symbol))

        def in_tables(size: int) -> bool:
            return all(lookup.fits(bindings[0] | {symbol: size}) for lookup in lookups)

        seen = [binding[symbol] for binding in bindings]
        least = 1 + bisect_left(range(1, min(seen)), True, key=holds)
        return least, _last_true(max(seen), lambda size: holds(size) and in_tables(size))

    ranges = {symbol: bounds_of(symbol) for symbol in sizes.free_symbols}
    others = [c for c in assumed if c not in bounds and not _is_evident(c, ranges)]
    return ValidSizes(ranges, plain_conditions(others, ranges))


def limits_of_tables(program: Program, example: Binding) -> list[sympy.Basic]:
    """The sizes past which a position would leave its table, each with the others as they are."""
    lookups = [*lookups_by_position(program)]

    def largest(symbol: sympy.Symbol) -> int | None:
        return _last_true(
            example[symbol], lambda n: all(x.fits({**example, symbol: n}) for x in lookups)
        )

    found = {symbol: largest(symbol) for symbol in program.sizes.free_symbols if lookups}
    return [sympy.Le(symbol, most) for symbol, most in found.items() if most]


def _factors(size: sympy.Basic) -> Sequence[sympy.Basic]:
    """`height * width` is positive if both are, and each of those is a plain bound."""
    parts = sympy.Mul.make_args(size)
    return parts if all(part.is_integer and not part.is_negative for part in parts) else [size]


def _is_evident(condition: sympy.Basic, ranges: dict[sympy.Symbol, tuple[int, int | None]]) -> bool:
    """Whether the lower bounds alone prove it, as they do `height + width >= 2`."""
    above = {
        s: least + sympy.Dummy(integer=True, nonnegative=True) for s, (least, _) in ranges.items()
    }
    return len(condition.free_symbols) > 1 and condition.xreplace(above) == sympy.true


def _last_true(start: int, holds: Callable[[int], bool]) -> int | None:
    end = start
    while holds(end):
        if end >= _LARGEST_SIZE:
            return None
        start, end = end, min(2 * end, _LARGEST_SIZE)
    return start + bisect_left(range(start + 1, end), True, key=lambda size: not holds(size))


def _is_monotonic(condition: sympy.Basic) -> bool:
    """A size that stands twice can make a period without a remainder, as in `n // 2 * 2 < n`."""
    parts = condition.args if isinstance(condition, sympy.And) else [condition]
    is_periodic = any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(condition))
    return not is_periodic and all(
        getattr(part, "rel_op", "") in ("<", "<=", ">", ">=") and part.count(sympy.Symbol) == 1
        for part in parts
    )


def hold_unvaried(program: Program, shown: Inputs, examples: Inputs) -> None:
    """pnnx writes a number into a reshape for a size that it was shown no other value of."""
    bindings = [program.sizes.bind(shapes_of(inputs)) for inputs in (*shown, *examples)]
    reshapes = [node for node in program.live_nodes() if node.target is aten.reshape.default]
    for size in dynamic_sizes(program, reshapes):
        value, *others = {substitute(size, binding) for binding in bindings}
        if not others:
            program.sizes.note_condition(sympy.Eq(size, value))
