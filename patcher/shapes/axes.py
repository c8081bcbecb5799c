"""Finds out, by trying other sizes, what the model allows along each axis."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

from patcher.shapes.probe import Axis, Probe, Types, with_sizes
from patcher.shapes.repair import Freedom, changed_axes, find_fixes

_LARGEST_STRIDE = 256
_REACH = 8  # how many times the present size is tried before an axis counts as unbounded
_MOST_TIED = 4


@dataclass(frozen=True)
class AxisRule:
    kind: Literal["fixed", "free", "tied"]
    multiple: int = 1
    most: int | None = None
    tied_to: list[Axis] = field(default_factory=list)


def axis_rules(probe: Probe, types: Types) -> dict[Axis, AxisRule]:
    axes = sorted(Freedom(None, set()).open_axes(types))
    rules: dict[Axis, AxisRule] = {}
    for axis in axes:
        if axis not in rules:
            rules |= _rules_with(probe, types, axis, [a for a in axes if a not in rules])
    return {axis: rules[axis] for axis in axes}


def _rules_with(
    probe: Probe, types: Types, axis: Axis, undecided: list[Axis]
) -> dict[Axis, AxisRule]:
    """The rule for `axis`, and for those that must change with it."""
    size = _size(types, axis)
    equal = [other for other in undecided if other != axis and _size(types, other) == size]
    for group in _groups(axis, equal):
        if (stride := _stride(probe, types, group)) is not None:
            most = _most(probe, types, group, stride)
            kind: Literal["free", "tied"] = "tied" if len(group) > 1 else "free"
            return {a: AxisRule(kind, stride, most, [b for b in group if b != a]) for a in group}
    others = {other for other in undecided if other != axis and _size(types, other) > 1}
    for step in (1, size) if others else ():
        changed = with_sizes(types, {axis: size + step})
        if not probe.accepts(changed):
            for fix in find_fixes(probe, changed, Freedom(others, set()), None, most_probes=20)[:1]:
                group = [axis, *changed_axes(changed, fix.types)]
                return {a: AxisRule("tied", tied_to=[b for b in group if b != a]) for a in group}
    return {axis: AxisRule("fixed")}


def _groups(axis: Axis, equal: list[Axis]) -> Iterable[list[Axis]]:
    yield [axis]
    same_place = [other for other in equal if other[1] == axis[1]]
    for count in range(1, len(equal) + 1) if len(equal) <= _MOST_TIED else ():
        yield from ([axis, *others] for others in combinations(equal, count))
    yield [axis, *same_place]
    yield [axis, *equal]


def _size(types: Types, axis: Axis) -> int:
    return types[axis[0]].shape[axis[1]]


def _accepts(probe: Probe, types: Types, group: Sequence[Axis], size: int) -> bool:
    return size > 0 and probe.accepts(with_sizes(types, dict.fromkeys(group, size)))


def _stride(probe: Probe, types: Types, group: Sequence[Axis]) -> int | None:
    """The smallest step by which the size can change, twice over."""
    size = _size(types, group[0])
    if not any(_accepts(probe, types, group, n) for n in (2 * size, size // 2, size + 1, size - 1)):
        return None
    for stride in (n for n in range(1, min(size, _LARGEST_STRIDE) + 1) if size % n == 0):
        for step in (stride, -stride):
            if all(_accepts(probe, types, group, size + times * step) for times in (1, 2)):
                return stride
    return None


def _most(probe: Probe, types: Types, group: Sequence[Axis], stride: int) -> int | None:
    size = _size(types, group[0])
    if _accepts(probe, types, group, size * _REACH):
        return None
    sizes = range(size, size * _REACH, stride)
    return sizes[bisect_left(sizes, True, key=lambda n: not _accepts(probe, types, group, n)) - 1]
