"""Searches for the nearest inputs that the model accepts."""

import math
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import chain

from patcher.shapes.guesses import Guess, mentioned_sizes, other_dtypes, other_layouts, solved_sizes
from patcher.shapes.probe import Axis, Probe, Types, is_sane

_MOST_FIXES = 4
_MOST_ROUNDS = 10
_BRANCHES = 2


@dataclass(frozen=True)
class Freedom:
    """What a fix may change. None is for every axis, and for the order of axes and inputs too."""

    axes: Set[Axis] | None
    dtypes: Set[int]

    def open_axes(self, types: Types) -> Set[Axis]:
        every = {(i, d) for i, each in enumerate(types) for d in range(len(each.shape))}
        return every if self.axes is None else self.axes


def find_fixes(
    probe: Probe, types: Types, freedom: Freedom, traced: Types | None, most_probes: int = 200
) -> list[Guess]:
    """Likeliest first. A guess that only gets further is the start of the next round."""
    budget, frontier, seen = probe.count + most_probes, [Guess(types)], {types}
    fixes: list[Guess] = []

    def unlikeliness(guess: Guess) -> tuple[float, ...]:
        return _unlikeliness(guess, types, traced)

    def progress(guess: Guess) -> int:
        failure = probe.failure(guess.types)
        return failure.progress if failure else 0

    for _ in range(_MOST_ROUNDS):
        further = []
        for start in frontier:
            for guesses in _guesses(probe, start, freedom):
                for guess in sorted(guesses, key=unlikeliness):
                    is_spent = probe.count > budget or len(fixes) >= _MOST_FIXES
                    if is_spent or guess.types in seen or not is_sane(guess.types):
                        continue
                    seen.add(guess.types)
                    if probe.accepts(guess.types):
                        fixes.append(guess)
                    elif progress(guess) > progress(start):
                        further.append(guess)
                if fixes:
                    break
        if fixes or not further:
            break
        frontier = sorted(further, key=lambda g: (-progress(g), unlikeliness(g)))[:_BRANCHES]
    if not fixes and traced and freedom.axes is None and probe.accepts(traced):
        return [Guess(traced, "the file was traced with other inputs")]
    return sorted(fixes, key=unlikeliness)


def _guesses(probe: Probe, start: Guess, freedom: Freedom) -> Iterator[list[Guess]]:
    """In waves. A later one is tried only if the earlier ones fix nothing."""
    types, names = start.types, probe.subject.names
    axes, plain = freedom.open_axes(types), probe.failure(types)
    assert plain

    def told(guesses: Iterable[Guess]) -> list[Guess]:
        return [
            Guess(g.types, ", and ".join(filter(None, (start.mistake, g.mistake)))) for g in guesses
        ]

    layouts = other_layouts(types, names) if freedom.axes is None else ()
    symbolic = probe.symbolic_failure(types) if axes else None
    solved = solved_sizes(types, symbolic, axes) if symbolic else ()
    yield told(chain(layouts, solved, other_dtypes(types, names, freedom.dtypes)))
    yield told(mentioned_sizes(types, plain, axes))


def changed_axes(before: Types, after: Types) -> dict[Axis, int]:
    return {
        (index, dim): new
        for index, (a, b) in enumerate(zip(before, after, strict=True))
        if len(a.shape) == len(b.shape)
        for dim, (old, new) in enumerate(zip(a.shape, b.shape, strict=True))
        if old != new
    }


def _unlikeliness(guess: Guess, types: Types, traced: Types | None) -> tuple[float, ...]:
    """A file's traced shapes decide. Then a slip of layout, a size seen elsewhere, a near one."""
    changes = changed_axes(types, guess.types)
    off_trace = 0
    if traced:
        off_trace = len(changed_axes(traced, guess.types))
        pairs = zip(traced, guess.types, strict=True)
        off_trace += sum(
            9 * (len(a.shape) != len(b.shape)) + (a.dtype != b.dtype) for a, b in pairs
        )
    given = [n for each in types for n in each.shape]
    keeps_sizes = sorted(n for each in guess.types for n in each.shape if n > 1) == sorted(
        n for n in given if n > 1
    )
    if keeps_sizes:
        return off_trace, 0
    oddness = sum(
        (new not in given) + (given.count(types[i].shape[d]) > 1) + 0.5 * _oddness(new)
        - 0.5 * _oddness(types[i].shape[d])
        for (i, d), new in changes.items()
    )  # fmt: skip
    distance = sum(abs(math.log(new / types[i].shape[d])) for (i, d), new in changes.items())
    return off_trace, 1, len(changes), oddness, distance


def _oddness(size: int) -> bool:
    """Designers pick round sizes."""
    return size > 4 and size % 8 != 0 and size % 10 != 0
