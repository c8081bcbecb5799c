"""A tape as lines of a schedule: calls of blocks, and the host's functions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from patcher.graph.host_calls import HostCall
from patcher.partition.replay import Carrier, Replay, as_formula, is_complex
from patcher.partition.tape import Op, Tape, Value, dtype_name
from patcher.report.findings import Origin
from patcher.torch_private import PythonPrinter

_LARGEST_UNIFORM = 256  # elements of a constant of one value that are worth storing


@dataclass(frozen=True)
class Line:
    """Each of `takes` is a literal, a constant, an argument, or what an earlier line gives."""

    work: Any  # a `Replay`, a `HostCall` or a `Loop`
    takes: tuple[Any, ...]
    gives: tuple[Any, ...]
    origin: Origin = field(default_factory=Origin)


class Variable:
    """What a line gives that is neither a tensor nor a symbol of the tape."""


def is_computed(operand: Any) -> bool:
    is_tensor = isinstance(operand, Value) and operand.constant is None
    return is_tensor or isinstance(operand, sympy.Symbol | Variable)


def lines_of(tape: Tape, starts: Mapping[Op, tuple[Replay, int]]) -> list[Line]:
    """`starts` has the first operation of each run of a block, with the run's number."""
    return _with_spent_targets([*_Writer().lines(tape, starts)])


class _Writer:
    def __init__(self) -> None:
        self._order: dict[Any, int] = {}  # in which the symbols were found
        self._before: list[Line] = []  # that make the operands of the line at hand

    def lines(self, tape: Tape, starts: Mapping[Op, tuple[Replay, int]]) -> Iterator[Line]:
        for op in tape.ops:
            if op in starts:
                replay, run = starts[op]
                yield from self._call(replay, run, op.origin)
                continue
            if not op.is_on_host:
                continue
            if op.name == "require":
                line = self._formula(op.target, op.args[0], ())
            else:
                line = Line(op.target, (*map(self._operand, op.args),), (*op.gives,), op.origin)
            self._order |= {x: len(self._order) + n for n, x in enumerate(line.gives)}
            yield from (*self._before, line)
            self._before = []

    def _call(self, replay: Replay, run: int, origin: Origin) -> Iterator[Line]:
        takes, gives = ([column[run] for column in each] for each in (replay.takes, replay.gives))
        pairs = {x: Variable() for x in (*takes, *gives) if is_complex(x)}
        operands = [pairs[x] if is_complex(x) else self._operand(x) for x in takes]
        yield from self._before
        self._before = []
        yield from (Line(HostCall("pairs"), (x,), (pairs[x],)) for x in filter(is_complex, takes))
        yield Line(replay, (*operands,), (*(pairs.get(x, x) for x in gives),), origin)
        yield from (Line(HostCall("complex"), (pairs[x],), (x,)) for x in filter(is_complex, gives))

    def _operand(self, operand: Any) -> Any:
        made = Variable()
        if isinstance(operand, Carrier):
            line = Line(HostCall("full", ("float32",)), (0, self._operand(operand.length)), (made,))
        elif isinstance(operand, sympy.Basic) and not operand.is_Symbol:
            line = self._formula(HostCall("formula"), operand, (made,))
        elif isinstance(operand, Value) and _is_large_and_uniform(constant := operand.constant):
            takes = constant.flatten()[0].item(), *operand.shape  # type: ignore[union-attr]
            line = Line(HostCall("full", (dtype_name(operand.dtype),)), takes, (made,))
        else:
            return operand
        self._before.append(line)
        return made

    def _formula(self, call: HostCall, formula: Any, gives: tuple[Any, ...]) -> Line:
        symbols = sorted(formula.free_symbols, key=self._order.__getitem__)
        text = PythonPrinter().doprint(as_formula(formula, symbols))
        return Line(replace(call, constants=(text,)), (*symbols,), gives)


def _is_large_and_uniform(x: Any) -> bool:
    if x is None or x.is_complex() or x.numel() <= _LARGEST_UNIFORM:
        return False
    first = x.flatten()[0]
    return bool(first.isfinite() and (x == first).all())


def _with_spent_targets(lines: Sequence[Line]) -> list[Line]:
    """Tells each `put` whether it may write in place, which keeps a loop over tiles linear."""
    last = {x: line for line in lines for x in line.takes if is_computed(x)}

    def told(line: Line) -> Line:
        is_put = isinstance(line.work, HostCall) and line.work.function == "put"
        is_spent = is_put and last.get(line.takes[0], line) is line
        return replace(line, work=HostCall("put", (is_spent,))) if is_put else line

    return [*map(told, lines)]
