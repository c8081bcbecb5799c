"""Guesses at what the inputs should have been. Each is only a guess until a probe accepts it."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from itertools import combinations, groupby
from typing import Any

import sympy
import torch

from patcher.graph.sizes import as_function
from patcher.shapes.probe import Axis, Failure, Types, with_sizes

_DTYPES = (torch.float32, torch.int64, torch.bool)
_STRIDES = (2, 4, 8, 16, 32, 64)
_FARTHEST = 8192
_MOST_NUMBERS = 8


@dataclass(frozen=True)
class Guess:
    types: Types
    mistake: str = ""  # empty for a wrong size


def other_layouts(types: Types, names: list[str]) -> Iterator[Guess]:
    def changed(index: int, shape: tuple[int, ...], mistake: str) -> Guess:
        new = (*types[:index], replace(types[index], shape=shape), *types[index + 1 :])
        return Guess(new, f"{names[index]} {mistake}")

    for a, b in combinations(range(len(types)), 2):
        order = [{a: b, b: a}.get(index, index) for index in range(len(types))]
        yield Guess(tuple(types[i] for i in order), f"{names[a]} and {names[b]} are swapped")
    batch = next((each.shape[:1] for each in types if len(each.shape) > 1), (1,))
    for index, shape in enumerate(each.shape for each in types):
        for size in dict.fromkeys(((1,), batch if len(types) > 1 else (1,))):
            yield changed(index, (*size, *shape), "has no batch axis")
        if len(shape) > 2:
            last = "has its channels last, where the model takes them first"
            yield changed(index, (shape[0], shape[-1], *shape[1:-1]), last)
            yield changed(index, (shape[0], *shape[2:], shape[1]), "should have its channels last")
        if len(shape) == 3:
            yield changed(index, (1, shape[2], *shape[:2]), "is HWC, and has no batch axis")
        if len(shape) == 2:
            yield changed(index, shape[::-1], "is transposed")
        if shape[:1] == (1,):
            yield changed(index, shape[1:], "has an axis too many")
        if shape:
            yield changed(index, (shape[0], 1, *shape[1:]), "has no channel axis")
    if len(types) > 1:
        batched = tuple(replace(each, shape=(1, *each.shape)) for each in types)
        yield Guess(batched, "the inputs have no batch axis")


def other_dtypes(types: Types, names: list[str], open_inputs: Set[int]) -> Iterator[Guess]:
    for index, dtype in ((i, dtype) for dtype in _DTYPES for i in sorted(open_inputs)):
        new = (*types[:index], replace(types[index], dtype=dtype), *types[index + 1 :])
        yield Guess(new, f"{names[index]} has the wrong dtype")


def solved_sizes(types: Types, failure: Failure, open_axes: Set[Axis]) -> Iterator[Guess]:
    """Sizes for which one of the model's last checks would have gone the other way."""
    now = {size: types[i].shape[d] for (i, d), size in failure.sizes.items() if size.is_Symbol}
    known = {n for each in types for n in each.shape}
    for guard in reversed(failure.guards):
        if not guard.free_symbols <= now.keys():
            continue
        symbols = sorted(guard.free_symbols, key=str)
        groups = [[s] for s in symbols]
        if len(symbols) > 1:  # a square image, say
            groups.append(symbols)
        for group in groups:
            axes = [axis for axis, size in failure.sizes.items() if size in group]
            for size in _flipping(guard, group, now, known) if open_axes >= set(axes) else ():
                yield Guess(with_sizes(types, dict.fromkeys(axes, size)))


def _flipping(
    guard: sympy.Basic, group: list[Any], now: dict[Any, int], known: Set[int]
) -> list[int]:
    holds, present = as_function(guard, list(now)), now[group[0]]

    def flips(size: int) -> bool:
        try:
            return not holds(*(size if s in group else n for s, n in now.items()))
        except (ArithmeticError, ValueError):
            return False

    sizes = range(1, max(_FARTHEST, min(2 * present, 1 << 18)))
    runs = [list(run) for is_flipped, run in groupby(sizes, flips) if is_flipped]
    below = [run for run in runs if run[0] < present][-1:]
    above = [run for run in runs if run[0] > present][:1]
    found = [size for size in known if flips(size)] + [run[0] for run in below + above]
    found += [run[-1] for run in below]
    rounded = (present // n * n + up for n in _STRIDES for up in (0, n))
    return found + [size for size in rounded if len(runs) > 1 and size and flips(size)]


def mentioned_sizes(types: Types, failure: Failure, open_axes: Set[Axis]) -> Iterator[Guess]:
    """For where symbols show nothing: the sizes that the error names, or that another input has."""
    numbers = [int(n) for n in re.findall(r"\d{1,9}", failure.finding.why)]
    numbers += [int(n) for shape in failure.operands for n in shape if n.is_Integer]
    numbers = list(dict.fromkeys(numbers))[:_MOST_NUMBERS]
    for index, dim in sorted(open_axes):
        present = types[index].shape[dim]
        others = [each.shape[dim] for each in types if len(each.shape) > dim]
        named = numbers if present in numbers or present == 1 else []
        gaps = [1 + a - b for a in numbers for b in numbers if b >= 1] if present == 1 else []
        for size in (n for n in (*others, *named, *gaps) if n > 0):
            yield Guess(with_sizes(types, {(index, dim): size}))
