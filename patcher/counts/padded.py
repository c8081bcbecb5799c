"""Counts are symbols in the shapes that a model sees, and bounds in those of its graph."""

import math
import operator
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.size_arithmetic import compute_size
from patcher.graph.sizes import Binding, Sizes, expression_of, substitute
from patcher.graph.types import SYMBOLIC

HEADROOM = 2  # a bound is this many times what the examples need
_RELATIONS = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


@dataclass
class Bounds:
    """Those that the model does not have. The first capture chooses them for all later ones."""

    given: int | None  # by the user
    unit: tuple[int, int] | None  # the input and the axis that they are multiples of
    multiples: dict[int, int] = field(default_factory=dict)  # by the count's number
    guessed: bool = False  # whether an input can pass one of them

    def choose(self, number: int, needs: Iterable[tuple[float, int]]) -> int:
        """`needs` has, for each example, the size that is wanted and the unit's."""
        if number not in self.multiples:
            self.multiples[number] = max(1, *(math.ceil(size / unit) for size, unit in needs))
        return self.multiples[number]


@dataclass(frozen=True)
class Count:
    value: Tensor  # one integer
    bound: sympy.Basic  # which may be a formula of dynamic sizes
    example: int


class Counts:
    """Its tensors are those of the recorder that builds the padded graph."""

    def __init__(self, sizes: Sizes, example: Binding) -> None:
        self._sizes, self._example = sizes, example
        self._counts: dict[sympy.Symbol, Count] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def new(self, value: Tensor, bound: Any, example: int) -> Any:
        size = self._sizes.new_count(max(example, 2))  # PyTorch takes 0 and 1 for special cases
        self._counts[expression_of(size)] = Count(value, expression_of(bound), example)
        return size

    def bear_on(self, size: Any) -> bool:
        if not isinstance(size, (*SYMBOLIC, sympy.Basic)):
            return False
        return not expression_of(size).free_symbols.isdisjoint(self._counts)

    def bound(self, size: Any) -> Any:
        """The size when every count is at its bound."""
        if not self.bear_on(size):
            return size
        bounds = {symbol: count.bound for symbol, count in self._counts.items()}
        largest = expression_of(size).xreplace(bounds)
        if self.least(size) > substitute(largest, self._example):
            raise Unsupported("a size shrinks as another, which follows the values, grows")
        return self._size(largest)

    def least(self, size: Any) -> Any:
        """In the example, were every count zero."""
        return substitute(expression_of(size), {**self._example, **dict.fromkeys(self._counts, 0)})

    def real(self, size: Any) -> Any:
        """As a tensor, if a count bears on it."""

        def known(part: sympy.Basic) -> Tensor | None:
            if not self.bear_on(part):
                dtype = torch.int64 if part.is_integer else torch.float32
                return torch.scalar_tensor(self._size(part), dtype=dtype)
            return self._counts[part].value if part in self._counts else None

        return compute_size(expression_of(size), known) if self.bear_on(size) else size

    def truth(self, condition: sympy.Basic) -> Tensor:
        if not isinstance(condition, sympy.Rel):
            raise Unsupported(f"ncnn cannot check that {condition}")
        return _RELATIONS[condition.rel_op](self.real(condition.lhs - condition.rhs), 0)

    def is_settled(self, condition: sympy.Basic) -> bool:
        """Whether it is enough to know that no count is negative."""
        unsigned = {count: sympy.Dummy(integer=True, nonnegative=True) for count in self._counts}
        return condition.xreplace(unsigned) in (sympy.true, sympy.false)

    def holds_anyway(self, condition: sympy.Basic) -> bool:
        """For counts from 2 on, as PyTorch's own questions about strides and slices do."""
        counts = {s: c for s, c in self._counts.items() if s in condition.free_symbols}
        usual = {symbol: max(count.example, 2) for symbol, count in counts.items()}
        others = (
            {**usual, symbol: size}
            for symbol, count in counts.items()
            for size in (2, max(substitute(count.bound, self._example), 2))
        )
        return all(substitute(condition, {**self._example, **each}) for each in others)

    def _size(self, expression: sympy.Basic) -> Any:
        example = substitute(expression, self._example)
        return self._sizes.size_of(expression, example) if expression.free_symbols else example


@dataclass(frozen=True)
class Padded:
    """Along each axis the real elements come first. The rest may hold anything."""

    data: Tensor
    shape: Sequence[Any]  # as the model sees it
    counts: Counts

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> set[int]:
        """Those that have padding."""
        return {axis for axis, size in enumerate(self.shape) if self.counts.bear_on(size)}

    def length(self, axis: int) -> Any:
        return self.counts.real(self.shape[axis])

    def filled(self, filler: Any = 0, axes: Iterable[int] | None = None) -> Tensor:
        """With `filler` as the padding of `axes`, or of all."""
        data = self.data
        for axis in sorted(self.axes if axes is None else self.among(axes)):
            is_padding = torch.arange(data.shape[axis]) >= self.length(axis)
            data = data.masked_fill(is_padding.reshape(-1, *[1] * (self.ndim - 1 - axis)), filler)
        return data

    def among(self, axes: Iterable[int]) -> set[int]:
        """Those of `axes` that have padding."""
        return self.axes & {axis % max(self.ndim, 1) for axis in axes}


COUNTS: ContextVar[Counts | None] = ContextVar("counts", default=None)  # during a capture
