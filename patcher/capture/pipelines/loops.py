"""Python loops whose count follows a size or values. Each round runs with a symbol as its index."""

import builtins
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.capture.dynamic import STAND_INS
from patcher.capture.pipelines.recorder import ROUNDS, PipelineRecorder
from patcher.graph.host_calls import END, ROUND
from patcher.graph.sizes import expression_of, is_fixed

# A list that a loop has filled gets so many more items, each of which refuses to be used. Code that
# takes the whole list drops them, and code that would take only some rounds' results meets one.
_TRAPS = 5000


class Rounds:
    """A sequence of `count` items. It has no `__len__`, which would have to be a plain number."""

    def __init__(self, loops: "Loops", count: Any, item: Callable[[Any], Any]) -> None:
        self._loops, self.count, self.item = loops, count, item

    def __iter__(self) -> Iterator[Any]:
        for index in self._loops.indices(self.count):
            yield self.item(index)

    def __bool__(self) -> bool:
        return bool(self.count > 0)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self.item(key + self.count if key < 0 else key)
        if (key.start or 0) < 0 or key.step not in (None, 1):
            return [*map(self.item, range(int(self.count))[key])]
        count = self._loops.recorder.length_of(self.count, key.start, key.stop, 1)
        return Rounds(self._loops, count, lambda index: self.item(index + (key.start or 0)))


class Loops:
    def __init__(self, recorder: PipelineRecorder) -> None:
        self.recorder = recorder
        self._counts: dict[int, tuple[Any, int]] = {}  # by trap: the loop's, and the example's
        self.unfinished: list[Any] = []  # the origins of the loops that have not run to their end

    def indices(self, count: Any) -> Iterator[Any]:
        recorder, builder, loop = self.recorder, self.recorder.builder, object()
        if (rounds := recorder.true(count)) < 2 or is_fixed(count):
            if not is_fixed(count):
                recorder.require(sympy.Eq(expression_of(count), rounds), is_small_case=True)
            yield from range(rounds)
            return
        outer, numbers = builder.rounds, dict[str, Any]()
        self.unfinished.append(builder.locate())
        for number in range(rounds):
            builder.rounds = *outer, (loop, number)
            index = recorder.new_number(number, "the index of a loop")
            recorder.define([index], ROUND, count, number)
            yield index
            numbers = self._unchanged(numbers)
        recorder.define([], END)
        builder.rounds = outer
        self.unfinished.pop()
        self._set_traps(loop, count, rounds)

    def over(self, x: Tensor, axis: int, item: Callable[[Tensor], Any] = lambda x: x) -> Rounds:
        return Rounds(self, x.shape[axis], lambda index: item(x.select(axis, index)))

    def split(self, x: Tensor, width: int, axis: int) -> Rounds:
        def part(index: Any) -> Tensor:
            return torch.ops.aten.slice.Tensor(x, axis, index * width, index * width + width)

        return Rounds(self, (x.shape[axis] + width - 1) // width, part)

    def whole(self, items: Sequence[Any]) -> list[Any]:
        """Without the traps, if it has all of them."""
        real = [x for x in items if id(x) not in self.recorder.traps]
        if len(items) - len(real) != _TRAPS * len({*map(id, items)} & self._counts.keys()):
            self.recorder.refuse_list()
        return real

    def stand_ins(self) -> dict[str, Any]:
        """For the built-ins that would fix a count."""
        recorder, number = self.recorder, STAND_INS["int"]

        class Integer(type(number)):  # type: ignore[misc]
            def __call__(cls, value: Any = 0, *args: Any) -> Any:
                is_read = isinstance(value, Tensor) and recorder.varies(value)
                return value.long().item() if is_read else number(value, *args)

        own = {
            name: getattr(self, f"_{name}") for name in ["range", "enumerate", "zip", "len", "sum"]
        }
        kinds = {"builtin": int, "symbolic": torch.SymInt}
        return STAND_INS | own | {"int": Integer("int", (int,), kinds)}

    def _range(self, *bounds: Any) -> Any:
        bounds = tuple(x.item() if isinstance(x, Tensor) else x for x in bounds)
        if is_fixed(*bounds):
            return range(*bounds)
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        count = ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
        return Rounds(self, torch.sym_max(count, 0), lambda index: start + index * step)

    def _as_rounds(self, items: Any) -> Any:
        is_varying = isinstance(items, Tensor) and items.ndim and not is_fixed(items.shape[0])
        return self.over(items, 0) if is_varying else items

    def _enumerate(self, iterable: Any, start: int = 0) -> Any:
        if not isinstance(items := self._as_rounds(iterable), Rounds):
            return enumerate(items, start)
        return Rounds(self, items.count, lambda index: (index + start, items.item(index)))

    def _zip(self, *iterables: Any, strict: bool = False) -> Any:
        each = [*map(self._as_rounds, iterables)]
        if not (each and all(isinstance(items, Rounds) for items in each)):
            return zip(*each, strict=strict)
        count = STAND_INS["min"](*(items.count for items in each), each[0].count)
        return Rounds(self, count, lambda index: tuple(items.item(index) for items in each))

    def _len(self, items: Any) -> Any:
        if isinstance(items, Rounds):
            return items.count
        if not (type(items) is list and (traps := {*map(id, items)} & self._counts.keys())):
            return STAND_INS["len"](items)
        count, rounds = self._counts[traps.pop()]
        if traps or len(self.whole(items)) != rounds:
            self.recorder.refuse_list()
        return count

    def _sum(self, items: Any, start: Any = 0) -> Any:
        if type(items) is list and not self._counts.keys().isdisjoint(map(id, items)):
            return start + torch.stack(self.whole(items)).sum(0)
        return builtins.sum(items, start)

    def _unchanged(self, before: dict[str, Any]) -> dict[str, Any]:
        """The plain numbers of the function that has the loop. One that moves would be frozen."""
        frame: Any = sys._getframe()
        while frame.f_globals is globals():
            frame = frame.f_back
        now = {name: x for name, x in frame.f_locals.items() if type(x) in (int, float, bool)}
        for name in (name for name in now if before.get(name, now[name]) != now[name]):
            self.recorder.refuse(
                "loop",
                f"{name} is a plain number that changes from round to round",
                "the count of rounds varies, and the files would keep the example's values",
                "compute it from the loop's variable, or with enumerate or len",
            )
        return now

    def _set_traps(self, loop: object, count: Any, rounds: int) -> None:
        made = {
            id(tensor): (tensor, number)
            for tensor, node in self.recorder.tracked()
            if (number := dict(node.meta[ROUNDS]).get(loop)) is not None
        }
        firsts = tuple(tensor for tensor, number in made.values() if number == 0)
        for items in gc.get_referrers(*firsts) if firsts else ():
            numbers = [made.get(id(x), (x, None))[1] for x in items] if type(items) is list else []
            if 1 in numbers:
                trap = torch.zeros(())
                self.recorder.traps[id(trap)], self._counts[id(trap)] = trap, (count, rounds)
                items[numbers.index(1) : numbers.index(1)] = [trap] * _TRAPS
