"""Picks the few dynamic sizes that show the most: odd ones, axes apart, both sides of a `min`."""

import math
import random
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import combinations

import sympy
from torch import Tensor

from patcher.graph.ir import Program, leaves
from patcher.graph.sizes import Binding, as_function, as_test, expression_of
from patcher.graph.types import SYMBOLIC
from patcher.sources.subject import shapes_of
from patcher.toolchain.shown_sizes import dynamic_sizes

Point = tuple[int, ...]  # a value for each free size

_COMBINATIONS = 300
_STEPS_BETWEEN = 33
_FARTHEST = 16  # times the larger example, for the other side of a bound


class SizePicker:
    """No size is below both examples: there a failure narrows the range, and here it is a fault."""

    def __init__(self, program: Program, examples: Sequence[Binding]) -> None:
        sizes, nodes = program.sizes, program.live_nodes()
        self._symbols = sizes.free_symbols
        self._examples = [tuple(example[s] for s in self._symbols) for example in examples]
        self._ranges = [(min(each), max(each)) for each in zip(*self._examples, strict=True)]
        formulas = dynamic_sizes(program, nodes)
        conditions = [sizes.current(condition.expression) for condition in sizes.conditions]
        conditions += [sympy.Ge(size, 1) for size in formulas]
        self._meets_conditions = as_test(set(conditions), self._symbols)
        arguments = (x for node in nodes for x in leaves(node.args) if isinstance(x, SYMBOLIC))
        formulas += [sizes.current(expression_of(x)) for x in arguments]
        self._forks = as_function(sympy.Tuple(*_forks(formulas)), self._symbols)
        self._candidates = {x: self._traits(x) for x in self._points() if self._is_valid(x)}
        self._seen = set().union(*map(self._traits, self._examples))

    def pick(self) -> Binding | None:
        """The cheapest sizes with the most that is new, if there is anything."""

        def worth(point: Point) -> tuple[int, int]:
            return len(self._candidates[point] - self._seen), -math.prod(point)

        best = max(self._candidates, key=worth, default=None)
        return self._binding(best) if best and worth(best)[0] else None

    def note(self, binding: Binding, is_accepted: bool) -> None:
        """A large size that the model rejects is usually past a table's end, as larger ones are."""
        point = tuple(binding[symbol] for symbol in self._symbols)
        traits = self._candidates.pop(point)
        if is_accepted:
            self._seen |= traits
        elif beyond := [i for i in range(len(point)) if ("beyond", i) in traits]:
            self._candidates = {
                other: each
                for other, each in self._candidates.items()
                if any(other[i] < point[i] for i in beyond)
            }

    def equal_pairs(self, tried: bool) -> list[tuple[sympy.Symbol, sympy.Symbol]]:
        """Sizes that the examples have equal, and that cannot, or did not, come apart."""
        possible = set().union(*self._candidates.values())

        def is_bound(i: int, j: int) -> bool:
            orders = {("apart", i, j, side) for side in (True, False)}
            return not orders & self._seen if tried else not orders <= possible

        return [
            (self._symbols[i], self._symbols[j])
            for i, j in combinations(range(len(self._symbols)), 2)
            if all(example[i] == example[j] for example in self._examples) and is_bound(i, j)
        ]

    def _binding(self, point: Point) -> Binding:
        return dict(zip(self._symbols, point, strict=True))

    def _is_valid(self, point: Point) -> bool:
        return min(point) > 1 and self._meets_conditions(*point)

    def _points(self) -> Iterator[Point]:
        """The line through the examples keeps to any condition that ties one size to another."""
        first, second = self._examples[:2]
        steps = math.gcd(*(b - a for a, b in zip(first, second, strict=True))) or 1
        line = [
            tuple(a + (b - a) * place // steps for a, b in zip(first, second, strict=True))
            for place in range(-steps - 4, 2 * steps + 5)
        ]
        line = [x for x in line if all(n >= r[0] for n, r in zip(x, self._ranges, strict=True))]
        yield from line
        alone = [self._alone(i) for i in range(len(first))]
        for i, values in enumerate(alone):
            yield from ((*x[:i], n, *x[i + 1 :]) for x in (first, second) for n in values)
        rng = random.Random(0)
        for _ in range(_COMBINATIONS if len(first) > 1 else 0):
            yield tuple(map(rng.choice, alone))

    def _alone(self, i: int) -> list[int]:
        """Some values of one size that are valid while the others stay as in an example."""
        low, high = self._ranges[i]

        def valid(values: range, count: int) -> Iterator[int]:
            for n in values:
                if count and any(self._is_valid((*x[:i], n, *x[i + 1 :])) for x in self._examples):
                    count -= 1
                    yield n

        near = [*valid(range(low, high), 8), *valid(range(high, 2 * high + 1), 8)]
        far = (range(times * high, (times + 1) * high) for times in (2, 4, _FARTHEST))
        return near + [n for values in far for n in valid(values, 1)] or [low]

    def _traits(self, point: Point) -> set[Hashable]:
        traits: set[Hashable] = set(enumerate(self._forks(*point)))
        for i, (size, (low, high)) in enumerate(zip(point, self._ranges, strict=True)):
            where = "beyond" if size > high else "between" if low < size < high else "example"
            traits |= {("odd", i, size % 2), (where, i)}
        ends = zip(point, *self._examples[:2], strict=True)
        places = [Fraction(size - a, b - a or 1) for size, a, b in ends]  # along the line
        for (i, a), (j, b) in combinations(enumerate(places), 2):
            if a != b:
                traits.add(("apart", i, j, a > b))
        return traits


def excluded_sizes(program: Program, examples: Sequence[Sequence[Tensor]]) -> list[Binding]:
    """Sizes between the first two examples, or just past them, that break the graph's conditions.

    Those that break the most come first.
    """
    sizes, symbols = program.sizes, program.sizes.free_symbols
    conditions = {sizes.current(condition.expression) for condition in sizes.conditions}
    if not (symbols and (conditions := {c for c in conditions if c.free_symbols})):
        return []
    first, second = ([sizes.bind(shapes_of(x))[s] for s in symbols] for x in examples[:2])
    ends = [(min(pair), max(pair)) for pair in zip(first, second, strict=True)]
    shares = (step / _STEPS_BETWEEN for step in range(_STEPS_BETWEEN))
    points = [tuple(low + int((high - low) * share) for low, high in ends) for share in shares]
    points += [tuple(high + step for _, high in ends) for step in range(1, _STEPS_BETWEEN)]
    answers = as_function(sympy.Tuple(*conditions), symbols)
    broken: dict[Point, int] = {}
    for point in (point for point in points if min(point) > 1):
        with suppress(ArithmeticError, ValueError):
            broken[point] = sum(not holds for holds in answers(*point))
    worst = sorted(filter(broken.__getitem__, broken), key=lambda point: -broken[point])
    return [dict(zip(symbols, point, strict=True)) for point in worst]


def _forks(formulas: Sequence[sympy.Basic]) -> list[sympy.Basic]:
    """Questions whose answers tell which way each `min`, `max` and remainder goes."""
    questions = set()
    for part in {part for formula in set(formulas) for part in sympy.preorder_traversal(formula)}:
        if type(part).__name__ in ("Min", "Max"):
            questions.add(sympy.Lt(*part.args[:2], evaluate=False))
        elif "Mod" in type(part).__name__:
            questions.add(sympy.Eq(part, 0, evaluate=False))
    return sorted(questions, key=str)
