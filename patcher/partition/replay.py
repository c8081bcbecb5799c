"""A block as a model of its own. Whatever differs between its runs is an input."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.graph.claims import ASSUME
from patcher.graph.ir import leaves, map_leaves
from patcher.graph.marks import marked
from patcher.partition.cutting import Block
from patcher.partition.forms import Slot, slots_of
from patcher.partition.tape import Op, Value
from patcher.report.findings import Finding, Origin
from patcher.runtime.host import Unmet
from patcher.sources.subject import ForeignModel, Subject
from patcher.torch_private import compute_sizes

aten = torch.ops.aten

Tensors = dict[int, Tensor]  # by number: the inputs, and then each result in turn
Column = tuple[Any, ...]  # an operand in each run

_SPARE = 2  # elements of a carrier, since no tensor may be empty and PyTorch takes 1 for fixed
_RESHAPES = aten.view.default, aten._unsafe_view.default, aten.reshape.default
_NEED_PLAIN_STRIDES = "as_strided", "view", "view_as", "view_as_complex"


@dataclass(frozen=True)
class Carrier:
    """Zeros of this length, which tell a graph a size that none of its tensors has."""

    length: Any


@dataclass(frozen=True)
class _Late:
    """An operand that is known only when the block runs."""

    of: Callable[[Tensors], Any]


@dataclass(frozen=True)
class _Call:
    op: Op  # of the first run
    target: Any
    arguments: Any
    results: list[int]


def as_formula(expression: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> sympy.Basic:
    """With these symbols as a, b, c and so on, in one form however it was written."""
    letters = zip(symbols, ascii_lowercase, strict=False)
    formula = expression.xreplace({x: sympy.Symbol(n, integer=x.is_integer) for x, n in letters})
    if not formula.is_Relational:
        return formula
    side, other = (formula.lhs - formula.rhs).expand().as_coeff_Add()[::-1]
    return formula.func(side, -other).canonical


def is_complex(operand: Any) -> bool:
    """Such a tensor enters and leaves a graph as pairs of reals."""
    return isinstance(operand, Value) and operand.dtype.is_complex


class Replay(ForeignModel):
    """`takes` has, for each input, its operand in each run. `gives` has that for the outputs."""

    def __init__(self, block: Block, readers: dict[Any, list[Op]]) -> None:
        super().__init__()
        self.block = block
        self.takes: list[Column] = []
        self.names: list[str] = []
        self.dtypes: list[torch.dtype] = []
        self._numbers: dict[Column, int] = {}  # of each tensor; an input's is negative
        self._sizes: dict[Column, _Late] = {}  # that a tensor has along some axis
        self._offsets: dict[Column, tuple[_Late, Any]] = {}  # the same, but for a constant
        columns = [*zip(*block.runs, strict=True)]
        results = [
            x for ops in columns for x in zip(*(op.gives for op in ops), strict=True) if x[0]
        ]
        own = {column[0] for column in results}
        for ops in columns:
            for column in zip(*(op.operands for op in ops), strict=True):
                if isinstance(column[0], Value) and column[0] not in own:
                    self._tensor(column)
        self._calls = [*map(self._call, columns)]
        runs = [set(run) for run in block.runs]
        self.gives = [
            column
            for column in results
            if any(
                not run.issuperset(readers.get(x, ())) for x, run in zip(column, runs, strict=True)
            )
        ] or [(*(run[-1].args[0] for run in block.runs),)]  # it only checks a claim
        self._outputs = [self._numbers[column] for column in self.gives]
        firsts = {column[0]: self._numbers[column] for column in results}
        last = {firsts[x]: op for op in block.runs[0] for x in op.reads() if x in firsts}
        self._spent = defaultdict(list)  # the tensors that each operation is the last to read
        for number in last.keys() - self._outputs:
            self._spent[last[number]].append(number)

    def forward(self, /, **inputs: Tensor) -> list[Tensor]:
        return self.replay(lambda origin: None, **inputs)

    def replay(self, at: Callable[[Origin | None], None], /, *args: Any, **inputs: Any) -> Any:
        tensors: dict[int, Any] = {
            -1 - place: inputs[name] for place, name in enumerate(self.names)
        }
        for place in (n for n, column in enumerate(self.takes) if is_complex(column[0])):
            tensors[-1 - place] = torch.complex(*tensors[-1 - place].unbind(-1))
        for call in self._calls:
            at(call.op.origin)
            args, kwargs = map_leaves(_Late, lambda late: late.of(tensors), call.arguments)
            if call.op.name in _NEED_PLAIN_STRIDES and call.target is not aten.reshape.default:
                args = args[0].contiguous(), *args[1:]
            if call.target is ASSUME and type(args[0]) is Tensor and not args[0].any():
                raise Unmet(args[1])
            with marked(call.op.origin.work):
                made = [x for x in leaves(call.target(*args, **kwargs)) if x is not None]
            for number, x, wanted in zip(
                call.results, made, filter(None, call.op.gives), strict=True
            ):
                tensors[number] = x if x.dtype == wanted.dtype else x.to(wanted.dtype)
            for number in self._spent.get(call.op, ()):
                tensors[number] = _Shape(tensors[number].shape)
        at(None)
        outputs = (tensors[number] for number in self._outputs)
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]

    def fitted(self, subject: Subject) -> Subject:
        return subject

    def reworded(self, finding: Finding) -> Finding:
        return finding

    def _call(self, ops: Sequence[Op]) -> _Call:
        op, slots = ops[0], slots_of(ops[0])
        columns = [*zip(*(each.operands for each in ops), strict=True)]
        operands = [*map(self._known, columns, slots)]
        open_places = [place for place, x in enumerate(operands) if x is NotImplemented]
        target = aten.reshape.default if op.target in _RESHAPES else op.target
        if target is aten.reshape.default and len(open_places) == 1 and -1 not in operands:
            operands[open_places.pop()] = -1
        for place in open_places:
            is_number = slots[place] is Slot.NUMBER
            operands[place] = (self._tensor if is_number else self._carried)(columns[place])
        if any(slots[place] is Slot.NUMBER for place in open_places):
            target = op.target.overloadpacket
            if op.name in ("clamp", "clip"):  # which take two tensors or two numbers
                operands = [torch.tensor(x) if type(x) in (int, float) else x for x in operands]
        items = iter(operands)
        arguments = map_leaves(object, lambda _: next(items), (op.args, op.kwargs))
        results = [x for x in zip(*(each.gives for each in ops), strict=True) if x[0]]
        return _Call(op, target, arguments, [self._add(x, len(self._numbers)) for x in results])

    def _known(self, column: Column, slot: Slot) -> Any:
        """`NotImplemented` for a number that nothing in the block tells."""
        if slot in (Slot.TENSOR, Slot.WEIGHT):
            return self._tensor(column)
        if slot is Slot.NOTHING or _is_literal(column):
            return column[0]
        if slot is Slot.NUMBER and not all(isinstance(x, sympy.Basic) for x in column):
            return NotImplemented
        return self._size(column, lambda column: None) or NotImplemented

    def _size(self, column: Column, otherwise: Callable[[Column], _Late | None]) -> _Late | None:
        if column in self._sizes:
            return self._sizes[column]
        if found := self._offsets.get(_without_offset(column)):
            size, offset = found[0], _offset(column) - found[1]
            return _Late(lambda tensors: size.of(tensors) + offset)
        if not all(isinstance(x, sympy.Basic) and not x.is_Symbol for x in column):
            return otherwise(column)
        symbols = [sorted(x.free_symbols, key=str) for x in column]
        _, *others = {*map(as_formula, column, symbols)}
        parts = [] if others else [self._size(x, otherwise) for x in zip(*symbols, strict=True)]
        if others or None in parts:
            return otherwise(column)
        lates = dict(zip(symbols[0], filter(None, parts), strict=True))
        return _Late(lambda x: compute_sizes(column[0], {s: n.of(x) for s, n in lates.items()}))

    def _carried(self, column: Column) -> _Late | None:
        def carrier(sizes: Column) -> _Late:
            lengths = (*(Carrier(size + _SPARE) for size in sizes),)
            zeros = self._tensor(lengths)
            self._sizes[sizes] = _Late(lambda tensors: zeros.of(tensors).shape[0] - _SPARE)
            return self._sizes[sizes]

        return self._size(column, carrier)

    def _tensor(self, column: Column) -> Any:
        first = column[0]
        if isinstance(first, Value) and first.constant is not None and len(set(column)) == 1:
            return first.constant
        if column not in self._numbers:
            self._add(column, -1 - len(self.takes))
            name = getattr(first, "name", "")
            is_named = name and name not in self.names and {x.name for x in column} == {name}
            self.names.append(name if is_named else f"input.{len(self.takes)}")
            self.dtypes.append(_dtype_of(column))
            self.takes.append(column)
        number = self._numbers[column]
        return _Late(lambda tensors: tensors[number])

    def _add(self, column: Column, number: int) -> int:
        self._numbers[column] = number
        shapes = [x.shape for x in column if isinstance(x, Value)]
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if not _is_literal(sizes) and sizes not in self._sizes:
                size = _Late(lambda tensors, axis=axis: tensors[number].shape[axis])  # type: ignore[misc]
                self._sizes[sizes] = size
                self._offsets.setdefault(_without_offset(sizes), (size, _offset(sizes)))
        return number


@dataclass(frozen=True)
class _Shape:
    """What is left of a tensor that no later operation reads."""

    shape: Sequence[Any]


def _is_literal(column: Collection[Any]) -> bool:
    first, *others = column
    return not isinstance(first, sympy.Basic) and all(x == first for x in others)


def _offset(column: Column) -> Any:
    first = column[0]
    return int(first.as_coeff_Add()[0]) if isinstance(first, sympy.Expr) else first


def _without_offset(column: Column) -> Column:
    return (*(x - _offset(column) for x in column),)


def _dtype_of(column: Column) -> torch.dtype:
    if isinstance(column[0], Value):
        return column[0].dtype.to_real()
    is_whole = all(isinstance(x, int) or getattr(x, "is_integer", None) is True for x in column)
    return torch.int64 if is_whole else torch.float32
