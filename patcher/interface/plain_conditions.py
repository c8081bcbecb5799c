"""Rewrites conditions on sizes as a person would: one `size % 32 == 0` for a network's dozens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from patcher.graph.sizes import as_test
from patcher.torch_private import size_functions

_LONGEST_PERIOD = 512
_SAMPLED = 8 * _LONGEST_PERIOD
_FAR = 1 << 20


def plain_conditions(
    conditions: Sequence[sympy.Basic], ranges: dict[sympy.Symbol, tuple[int, int | None]]
) -> list[sympy.Basic]:
    """A size's bounds in `ranges` close in on the values that meet its own conditions."""
    plain = [c for c in conditions if len(c.free_symbols) > 1]
    for symbol, (least, most) in ranges.items():
        if not (own := [c for c in conditions if c.free_symbols == {symbol}]):
            continue
        holds = as_test(own, [symbol])
        least = next(filter(holds, range(least, least + _SAMPLED)), least)
        most = _last_valid(holds, least, min(most or _FAR, _FAR)) or most
        ranges[symbol], end = (least, most), min(most or _FAR, _FAR)
        tried = [*range(least, least + _SAMPLED), *range(end - _LONGEST_PERIOD, end + 1)]
        valid = {n: holds(n) for n in tried if least <= n <= end}
        if len(own_sizes := [n for n in valid if valid[n]]) < _SAMPLED // 2 and _is_run(own_sizes):
            ranges[symbol] = least, own_sizes[-1]
            continue
        periodic = _as_remainder(symbol, valid)
        plain += own if periodic is None else periodic
    return plain


def _last_valid(holds: Callable[[int], bool], least: int, end: int) -> int | None:
    """None unless the valid sizes come to an end well before `end`."""

    def valid_from(start: int) -> list[int]:
        return list(filter(holds, range(start, start + _LONGEST_PERIOD)))

    starts = range(least, end - _LONGEST_PERIOD, _LONGEST_PERIOD)
    if not starts or valid_from(starts[-1]):
        return None
    place = bisect_left(starts, True, key=lambda start: not valid_from(start))
    return valid_from(starts[place - 1])[-1] if place else None


def _is_run(sizes: list[int]) -> bool:
    return bool(sizes) and sizes[-1] - sizes[0] + 1 == len(sizes)


def _as_remainder(symbol: sympy.Symbol, valid: dict[int, bool]) -> list[sympy.Basic] | None:
    """If the valid sizes are one run of remainders."""
    if all(valid.values()):
        return []
    starts = [n for n, holds in valid.items() if holds and valid.get(n - 1) is False]
    if len(starts) < 2 or (period := starts[1] - starts[0]) > _LONGEST_PERIOD:
        return None
    start, width = starts[0], sum(valid[n] for n in range(*starts[:2]))
    if any(holds != ((n - start) % period < width) for n, holds in valid.items()):
        return None
    remainder: Any = size_functions.PythonMod
    if width == 1:
        return [sympy.Eq(remainder(symbol, period), start % period)]
    return [sympy.Lt(remainder(symbol + -start % period, period), width)]
