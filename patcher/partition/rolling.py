"""Rolls the rounds of a loop into one line. One whose count varies must roll, and any other may."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import Any

from patcher.errors import ExportError
from patcher.graph.host_calls import END, ROUND, Claim, HostCall
from patcher.partition.lines import Line, Variable, is_computed
from patcher.partition.tape import Value
from patcher.report.findings import Finding

Rounds = Sequence[Sequence[Line]]
Place = tuple[int, int]  # a line of a round, and one of its results

_FEWEST_ROUNDS, _LONGEST_ROUND = 3, 256
_INDEX = Variable()  # stands for the number of the round, in any loop


@dataclass(frozen=True)
class Loop:
    """Its line takes the count, and then a value for each of `given`. Equal loops are equal."""

    wiring: Hashable
    body: Sequence[Line] = field(compare=False)
    index: Variable = field(compare=False)
    given: Sequence[Variable] = field(compare=False)
    table: dict[Variable, Sequence[Any]] = field(compare=False)  # a constant for each round
    carried: dict[Variable, tuple[Variable, Any]] = field(compare=False)  # the first and the next
    gathered: dict[Variable, Sequence[Any]] = field(compare=False)


class _Unlike(Exception):
    """The rounds do not do the same."""


def rolled(lines: Sequence[Line], claims: list[Claim]) -> list[Line]:
    """`claims` gains what the loops require of their counts."""
    lines = [*lines]
    while (end := next((n for n, x in enumerate(lines) if _is(x, END)), None)) is not None:
        marks = [n for n in range(end) if _is(lines[n], ROUND)]
        marks = marks[-1 - lines[marks[-1]].takes[1] :]
        lines = _with_varying_loop(lines, marks, end, claims)
    return _with_fixed_loops([], lines, [])[0]


def _is(line: Line, *functions: str) -> bool:
    return isinstance(line.work, HostCall) and line.work.function in functions


def _with_varying_loop(
    lines: list[Line], marks: list[int], end: int, claims: list[Claim]
) -> list[Line]:
    """A first or a last round that differs from the others stands by itself."""
    first = lines[marks[0]]
    # The count's formula stands before each mark, and only the first is needed.
    counts = {lines[mark].takes[0] for mark in marks[1:]} - {count := first.takes[0]}
    rounds = [
        [x for x in lines[mark + 1 : stop] if counts.isdisjoint(x.gives)]
        for mark, stop in zip(marks, [*marks[1:], end], strict=True)
    ]

    def indexed(number: int, formula: str, *takes: Any) -> list[Line]:
        index = Line(HostCall("formula", (formula,)), takes, lines[marks[number]].gives)
        return [index, *rounds[number]]

    for head, tail in ((0, 0), (1, 0), (0, 1), (1, 1)):
        middle = [indexed(n, f"a + {head}", _INDEX) for n in range(head, len(rounds) - tail)]
        later = [*(indexed(-1, "a - 1", count) if tail else ()), *lines[end + 1 :]]
        try:
            loop, later = _roll(middle, times := Variable(), later, has_table=False)
        except _Unlike:
            continue
        least = f"{head + tail + 1} rounds" if head or tail else "a round"
        where = f"{first.origin.location}: {first.origin.source}"
        claims.append(
            claim := Claim(f"a loop has at least {least}, at {where}", first.origin, True)
        )
        return [
            *lines[: marks[0]],
            Line(HostCall("require", (f"a > {head + tail}",), claim=claim.text), (count,), ()),
            Line(HostCall("formula", (f"a - {head + tail}",)), (count,), (times,)),
            *(indexed(0, "0") if head else ()),
            loop,
            *later,
        ]
    few = "give an example with more rounds, or " if len(rounds) < 2 * 2 else ""
    finding = Finding(
        "loop",
        "the count of this loop varies, and its rounds do not do the same",
        origin=first.origin,
        why="each round must run the same operations, on its own values or the last round's",
        next=f"{few}move what differs out of the loop",
    )
    raise ExportError([finding])


def _with_fixed_loops(
    done: list[Line], lines: list[Line], later: list[Line]
) -> tuple[list[Line], list[Line]]:
    """`done` and then `lines`, rolled, and `later` as it then reads their results."""
    for start, length, count in _repetitions(lines):
        for head, tail in product(range(3), repeat=2):
            starts = range(start + head * length, start + (count - tail) * length, length)
            if len(starts) < _FEWEST_ROUNDS:
                continue
            rest = lines[starts[-1] + length :]
            try:
                loop, after = _roll(
                    [lines[n : n + length] for n in starts], len(starts), rest + later
                )
            except _Unlike:
                continue
            done, (loop, *after) = _with_fixed_loops(done, lines[: starts[0]], [loop, *after])
            return _with_fixed_loops([*done, loop], after[: len(rest)], after[len(rest) :])
    return [*done, *lines], later


def _repetitions(lines: Sequence[Line]) -> list[tuple[int, int, int]]:
    """The start, the length of a round and the count, for those first that save the most."""
    numbers: dict[Hashable, int] = {}
    works = [numbers.setdefault((x.work, len(x.takes)), len(numbers)) for x in lines]
    found = []
    for length in range(1, min(len(works) // _FEWEST_ROUNDS, _LONGEST_ROUND) + 1):
        start = 0
        for is_same, group in groupby(map(int.__eq__, works, works[length:])):
            count = (size := len([*group])) // length + 1
            found += [(start, length, count)] if is_same and count >= _FEWEST_ROUNDS else []
            start += size
    calls = (
        x for x in found if not all(isinstance(y.work, HostCall) for y in lines[x[0] :][: x[1]])
    )
    return sorted(calls, key=lambda x: -x[1] * (x[2] - 1))[:8]


def _roll(
    rounds: Rounds, times: Any, later: Sequence[Line], has_table: bool = True
) -> tuple[Line, list[Line]]:
    """The loop's line, and the later lines as they read it. The body is the last round."""
    if len(rounds) < 2 or len({(*((x.work, len(x.takes)) for x in each),) for each in rounds}) > 1:
        raise _Unlike
    roller = _Roller(rounds, has_table)
    body = [
        replace(
            lines[-1], takes=(*map(roller.operand, zip(*(x.takes for x in lines), strict=True)),)
        )
        for lines in zip(*rounds, strict=True)
    ]
    later = [replace(line, takes=(*roller.read_later(line),)) for line in later]
    return roller.line(body, times), later


class _Roller:
    def __init__(self, rounds: Rounds, has_table: bool) -> None:
        self._rounds, self._has_table, self._last = rounds, has_table, len(rounds) - 1
        self._made = {
            x: (number, (row, place))
            for number, lines in enumerate(rounds)
            for row, line in enumerate(lines)
            for place, x in enumerate(line.gives)
        }
        self._index, self._given = Variable(), dict[Any, Variable]()
        self._table: dict[Hashable, Variable] = {}
        self._carried: dict[Hashable, tuple[Variable, Variable, Any]] = {}
        self._earlier: dict[tuple[int, Place], Variable] = {}  # after the loop, by how many rounds
        self._gathered: dict[tuple[Place, ...], Variable] = {}

    def operand(self, column: Sequence[Any]) -> Any:
        """What the body takes, where the rounds take these."""
        if column[-1] in self._made:
            number, place = self._made[column[-1]]
            delay = self._last - number
            wanted = [None] * delay + [(n, place) for n in range(len(column) - delay)]
            if [*map(self._made.get, column)] != wanted:
                raise _Unlike
            return self._delayed(place, (*column[:delay],))
        if all(x is column[0] or x == column[0] for x in column):
            is_outer = is_computed(column[0]) and column[0] is not _INDEX
            return self._outer(column[0]) if is_outer else self._own(column[0])
        kinds = {(x.shape, x.dtype) if isinstance(x, Value) else x is None for x in column}
        if not self._has_table or any(map(is_computed, column)) or len(kinds) > 1:
            raise _Unlike
        return self._table.setdefault((*column,), Variable())

    def read_later(self, line: Line) -> Iterator[Any]:
        for is_inner, group in groupby(line.takes, self._made.__contains__):
            operands = [*group]
            if is_inner and _is(line, "concat", "stack") and (joined := self._list_of(operands)):
                yield joined
            else:
                yield from map(self._final, operands) if is_inner else operands

    def line(self, body: Sequence[Line], times: Any) -> Line:
        table = {x: column for column, x in self._table.items()}
        carried = {x: (first, later) for x, first, later in self._carried.values()}
        gathered = {x: [*map(self._at, places)] for places, x in self._gathered.items()}
        gives = *(x for line in body for x in line.gives), *carried, *gathered
        numbers = {x: n for n, x in enumerate((*gives, self._index, *self._given.values(), *table))}

        def wired(operands: Any) -> Hashable:
            return (*(numbers[x] if is_computed(x) else (x,) for x in operands),)

        groups: Any = (
            *(x.takes for x in body),
            *carried.values(),
            *gathered.values(),
            *table.values(),
        )
        wiring = *(x.work for x in body), *map(wired, groups)
        loop = Loop(wiring, body, self._index, [*self._given.values()], table, carried, gathered)  # type: ignore[arg-type]
        return Line(loop, (times, *self._given), gives)

    def _own(self, operand: Any) -> Any:
        return self._index if operand is _INDEX else operand

    def _outer(self, operand: Any) -> Variable:
        return self._given.setdefault(operand, Variable())

    def _at(self, place: Place) -> Any:
        return self._rounds[-1][place[0]].gives[place[1]]

    def _delayed(self, place: Place, firsts: tuple[Any, ...]) -> Any:
        """The value at this place, as many rounds ago as there are values for the first rounds."""
        if not firsts:
            return self._at(place)
        if (key := (place, firsts)) not in self._carried:
            later = self._delayed(place, firsts[1:])
            self._carried[key] = Variable(), self._outer(firsts[0]), later
            self._earlier[len(firsts) - 1, place] = self._carried[key][0]
        return self._carried[key][0]

    def _final(self, operand: Any) -> Any:
        number, place = self._made[operand]
        if number == self._last:
            return operand
        # With two rounds, the one before the last could as well be the first.
        if number == 0 or (self._last - number, place) not in self._earlier:
            raise _Unlike
        return self._earlier[self._last - number, place]

    def _list_of(self, operands: Sequence[Any]) -> Variable | None:
        """If they are the same results of every round, in order."""
        found = [self._made[x] for x in operands]
        places = (*(place for number, place in found if number == 0),)
        if found != [(number, place) for number in range(self._last + 1) for place in places]:
            return None
        return self._gathered.setdefault(places, Variable())
