"""Symbols for the sizes that vary, fake tensors that have them, and the conditions on them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
from torch import Tensor

from patcher.graph.types import SYMBOLIC, TensorType
from patcher.report.findings import Origin
from patcher.torch_private import (
    FakeTensor,
    OpOverload,
    PythonPrinter,
    SymbolicSizes,
    enable_python_dispatcher,
    hint_of,
    quiet_fake_errors,
    symbolic_expression,
)

Binding = Mapping[sympy.Symbol, int]


@dataclass(frozen=True)
class SizeAssumption:
    """Something that the code at `origin` took to be true of the sizes."""

    expression: sympy.Basic
    origin: Origin


class Sizes:
    """One per conversion. A graph with fixed shapes has no symbols and no conditions."""

    def __init__(self) -> None:
        self.symbols: dict[tuple[int, int], sympy.Symbol] = {}  # by input and axis
        self.others: dict[sympy.Symbol, int] = {}  # those that a pipeline's host finds, as found
        self.conditions: list[SizeAssumption] = []
        self.recent_guards: deque[sympy.Basic] = deque(maxlen=4)  # with those left out above
        self.locate: Callable[[], Origin] = Origin
        self.takes_condition: Callable[[sympy.Basic], bool] | None = None  # if it is about values
        self._inferring: OpOverload | None = None

    @cached_property
    def _torch(self) -> SymbolicSizes:
        return SymbolicSizes(self.note_condition)

    @property
    def free_symbols(self) -> list[sympy.Symbol]:
        """Those that have not turned out to follow from others."""
        return [s for s in dict.fromkeys(self.symbols.values()) if self.current(s) == s]

    def new_size(self, input_index: int, axis: int, example: int) -> Any:
        size = self._torch.new_size(example)
        self.symbols[input_index, axis] = expression_of(size)
        return size

    def new_count(self, example: int) -> Any:
        """A size that follows values. It never reaches the graph."""
        return self._torch.new_count(example)

    def new_number(self, example: int) -> Any:
        """An integer that Python reads, or the index of a loop."""
        return self._torch.new_number(example)

    def size_of(self, expression: sympy.Basic, example: int) -> Any:
        return self._torch.size_of(expression, example)

    def current(self, expression: sympy.Basic) -> sympy.Basic:
        return self._torch.current(expression)

    def equate(self, pairs: Iterable[tuple[sympy.Symbol, sympy.Symbol]]) -> None:
        """Makes each pair one size."""
        for a, b in pairs:
            self._torch.equate(a, b)

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[sympy.Symbol, int]:
        own = {symbol: shapes[index][axis] for (index, axis), symbol in self.symbols.items()}
        return own | self.others

    def resolve(self, shape: Sequence[Any], binding: Binding) -> tuple[int, ...]:
        return tuple(substitute(self.current(expression_of(size)), binding) for size in shape)

    def violated(self, binding: Binding) -> list[SizeAssumption]:
        return [c for c in self.conditions if not substitute(c.expression, binding)]

    def fake(self, tensor_type: TensorType) -> Tensor:
        return self._torch.fake(tensor_type.shape, tensor_type.dtype)

    def as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.fake(TensorType.of(tensor))

    def run_on_fakes(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._inferring = op
        try:
            with self._torch.fake_mode, enable_python_dispatcher(), quiet_fake_errors():
                return op(*args, **kwargs)
        finally:
            self._inferring = None

    def note_condition(self, expression: sympy.Basic) -> None:
        self.recent_guards.append(expression)
        # Shape inference also asks about strides and about which kernel would run. Of its
        # questions only equalities and the bounds of slices bear on the result.
        if op := self._inferring:
            is_bound = op.is_view and not expression.has(sympy.Ne)
            if not (isinstance(expression, sympy.Eq) or is_bound):
                return
        if not (self.takes_condition and self.takes_condition(expression)):
            self.conditions.append(SizeAssumption(expression, self.locate()))


def example_of(size: Any) -> Any:
    return hint_of(size) if isinstance(size, SYMBOLIC) else size


def expression_of(size: Any) -> sympy.Basic:
    return symbolic_expression(size) if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(s, SYMBOLIC) and expression_of(s).free_symbols for s in sizes)


def is_one(size: Any) -> bool:
    """Unlike `size == 1`, this assumes nothing about a size that varies."""
    return is_fixed(size) and size == 1


def is_empty(shape: Sequence[Any]) -> bool:
    return any(is_fixed(size) and size == 0 for size in shape)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the sizes are equal whatever values the symbols take."""
    return len(first) == len(second) and all(
        a == b if is_fixed(a, b) else sympy.expand(expression_of(a) - expression_of(b)) == 0
        for a, b in zip(first, second, strict=True)
    )


def settle(size: Any) -> Any:
    """A plain number for a symbolic size that has turned out to be fixed."""
    return substitute(expression_of(size), {}) if is_fixed(size) else size


def substitute(expression: sympy.Basic, binding: Binding) -> Any:
    """A formula that divides by zero gives 0, which is no size and fails as a condition."""
    numbers = {symbol: sympy.Integer(size) for symbol, size in binding.items()}
    try:
        value = sympy.sympify(expression.xreplace(numbers))
    except ZeroDivisionError:
        return 0
    if value.is_Boolean:
        return bool(value)
    return int(value) if value.is_Integer else float(value)


def as_function(expression: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    """For an expression that is evaluated at thousands of sizes."""
    return sympy.lambdify(symbols, expression, [{"math": math}], PythonPrinter())


def as_test(
    conditions: Iterable[sympy.Basic], symbols: Sequence[sympy.Symbol]
) -> Callable[..., bool]:
    """Whether sizes, in the order of `symbols`, meet every condition."""
    answers = as_function(sympy.Tuple(*conditions), symbols)

    def holds(*sizes: int) -> bool:
        try:
            return all(answers(*sizes))
        except (ArithmeticError, ValueError):
            return False

    return holds
