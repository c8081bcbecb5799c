"""Cuts tapes into blocks, so that a weight is in one block however often it is used.

An *anchor* is an operation with a large weight. Anchors that always follow one another, with the
same operations between them, make a *core*: a module that is called many times, or each stretch of
it that all its calls have in common. What lies between cores and the host's steps is *glue*.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from patcher.graph.host_calls import AS_HOST_FUNCTION, ModuleCall
from patcher.partition.forms import Slot, form_of, slots_of
from patcher.partition.phases import leading_to, phase_turns
from patcher.partition.tape import Op, Tape, Value

_ALWAYS_AN_ANCHOR = 4096  # elements
_ANCHOR_SHARE = 1 / 500  # of all the weights, which makes a smaller one an anchor too
_OWN_GRAPH_SHARE = 1 / 16  # for a module that the pipeline itself calls, to be cut from the last
_FEWEST_JOINED = 3


@dataclass(eq=False)
class Block:
    """Runs of operations that have the same forms and the same wiring."""

    runs: list[list[Op]]
    weights: int = 0  # of its anchors; glue has none
    work: int = 0  # multiply-adds of one run, roughly
    makes_a_phase: bool = False


def cut(tapes: Sequence[Tape], by_shape: bool, at_phases: bool) -> tuple[list[Tape], list[Block]]:
    """The tapes, with more operations on the host where no shared graph could do them."""
    while True:
        cutter = _Cutter([op for tape in tapes for op in tape.ops], by_shape, at_phases)
        blocks = cutter.blocks()
        if not (sites := {*map(_site, cutter.unshareable(blocks))}):
            return [*tapes], blocks
        tapes = [
            replace(tape, ops=[op.on_host() if _site(op) in sites else op for op in tape.ops])
            for tape in tapes
        ]


def _site(op: Op) -> Hashable:
    return op.target, op.origin.file, op.origin.line


class _Cutter:
    def __init__(self, ops: list[Op], by_shape: bool, at_phases: bool) -> None:
        self._ops, numbers = ops, dict[Hashable, int]()
        self._slots = {op: [] if op.is_on_host else slots_of(op) for op in ops}
        self._forms = [
            -1
            if op.is_on_host
            else numbers.setdefault(form_of(op, self._slots[op], by_shape), len(numbers))
            for op in ops
        ]
        self._makers = {
            x: (place, n) for place, op in enumerate(ops) for n, x in enumerate(op.gives)
        }
        weights = [self._matrices(op) for op in ops]
        self._total = sum(math.prod(x.shape) for x in {x for each in weights for x in each})
        least = min(_ALWAYS_AN_ANCHOR, self._total * _ANCHOR_SHARE)
        sizes = [sum(math.prod(x.shape) for x in each) for each in weights]
        self._anchors = {place: size for place, size in enumerate(sizes) if size and size >= least}
        self._next = dict(zip(self._anchors, [*self._anchors][1:], strict=False))
        self._inside: defaultdict[ModuleCall, list[int]] = defaultdict(list)  # the anchors of each
        self._places = defaultdict(list)  # of the anchors of each form
        for place in self._anchors:
            self._places[self._forms[place]].append(place)
            for call in ops[place].scope:
                self._inside[call].append(place)
        layers = {ops[place] for place in self._anchors}
        self._turns = phase_turns(ops, layers) if at_phases else set()
        self._for_phases = leading_to(self._turns, ops, layers)

    def blocks(self) -> list[Block]:
        blocks, is_taken = [], [op.is_on_host for op in self._ops]
        for first in self._anchors:
            if not is_taken[first]:
                starts, length = self._core(self._places[self._forms[first]], is_taken)
                anchors = [n for n in range(starts[0], starts[0] + length) if n in self._anchors]
                weights = sum(self._anchors[n] for n in anchors)
                runs = [self._ops[start : start + length] for start in starts]
                blocks.append(Block(runs, weights, sum(map(self._work, anchors))))
                for start in starts:
                    is_taken[start : start + length] = [True] * length
        glue: dict[Hashable, Block] = {}
        stretches = [*zip(is_taken, accumulate(op in self._turns for op in self._ops), strict=True)]
        for (taken, _), group in groupby(range(len(self._ops)), stretches.__getitem__):
            if not taken:
                start, length = (places := [*group])[0], len(places)
                key = *self._forms[start : start + length], *self._wiring(start, 0, length)
                run = self._ops[start : start + length]
                new = Block([], makes_a_phase=not self._for_phases.isdisjoint(run))
                glue.setdefault(key, new).runs.append(run)
        return [*blocks, *glue.values()]

    def unshareable(self, blocks: Sequence[Block]) -> Iterator[Op]:
        """Slices whose place differs from run to run, and joins of the results of many runs."""
        runs = {op: id(run) for block in blocks for run in block.runs for op in run}
        for block in blocks:
            for column in zip(*block.runs, strict=True):
                if (op := column[0]).name not in AS_HOST_FUNCTION:
                    continue
                places = (n for n, slot in enumerate(self._slots[op]) if slot is Slot.PLACE)
                for starts in ({each.operands[n] for each in column} for n in places):
                    if len(starts) > 1 and any(isinstance(start, int) for start in starts):
                        yield op
                if AS_HOST_FUNCTION[op.name][0] in ("concat", "stack"):
                    makers = (
                        self._ops[self._makers[x][0]] for x in op.args[0] if x in self._makers
                    )
                    pieces = {(_site(x), x.origin.module, runs.get(x, id(x))) for x in makers}
                    counts = Counter(piece[:-1] for piece in pieces)
                    if max(counts.values(), default=0) >= _FEWEST_JOINED:
                        yield op

    def _core(self, starts: list[int], is_taken: list[bool]) -> tuple[list[int], int]:
        """From the anchors of one form: where each of the core's runs starts, and their length."""
        last, weights = 0, self._anchors[starts[0]]
        while (anchor := self._next.get(starts[0] + last)) is not None:
            step = anchor - starts[0]
            follows = self._places[self._forms[anchor]] == [start + step for start in starts]
            if (
                not follows
                or is_taken[anchor]
                or self._parts_ways(starts[0] + last, anchor, weights)
            ):
                break
            if not self._agree(starts, last + 1, step + 1):
                break
            last, weights = step, weights + self._anchors[anchor]

        def is_its_own(offset: int) -> bool:
            """Whether it is in a call of a module that has no anchor but this core's."""
            return all(
                0 <= start + offset < len(self._ops)
                and not is_taken[start + offset]
                and any(
                    (inner := self._inside.get(call))
                    and start <= inner[0]
                    and inner[-1] <= start + last
                    for call in self._ops[start + offset].scope
                )
                for start in starts
            )

        head, end = 0, last + 1
        while is_its_own(end) and self._agree(starts, end, end + 1):
            end += 1
        while is_its_own(-head - 1) and len({self._forms[n - head - 1] for n in starts}) == 1:
            head += 1
        while head and not self._agree([start - head for start in starts], 0, head + end):
            head -= 1
        return [start - head for start in starts], head + end

    def _parts_ways(self, before: int, after: int, weights: int) -> bool:
        """Large modules that the pipeline calls in turn can then be loaded in turn."""
        calls = self._ops[after].scope[:1]
        if not calls or calls == self._ops[before].scope[:1]:
            return False
        coming = sum(self._anchors[place] for place in self._inside[calls[0]])
        return min(weights, coming) >= self._total * _OWN_GRAPH_SHARE

    def _agree(self, starts: Sequence[int], first: int, end: int) -> bool:
        """Whether the runs from these starts are alike in this range, and may be in a core."""
        forms = [self._forms[start + first : start + end] for start in starts]
        if -1 in forms[0] or any(each != forms[0] for each in forms):
            return False
        if any(self._for_phases.intersection(self._ops[n + first : n + end]) for n in starts):
            return False
        return len({(*self._wiring(start, first, end),) for start in starts}) == 1

    def _wiring(self, start: int, first: int, end: int) -> Iterator[Hashable]:
        """For each tensor that is read: where in the run it was made, or None if before it."""
        for op in self._ops[start + first : start + end]:
            for operand in op.operands:
                if isinstance(operand, Value):
                    place, number = self._makers.get(operand, (-1, 0))
                    yield (place - start, number) if place >= start else None

    def _matrices(self, op: Op) -> list[Value]:
        pairs = zip(op.operands, self._slots[op], strict=False)
        return [x for x, slot in pairs if slot is Slot.WEIGHT and len(x.shape) > 1]

    def _work(self, anchor: int) -> int:
        op = self._ops[anchor]
        width = max(self._matrices(op)[0].shape[0], 1)
        return 0 if "embedding" in op.name else self._anchors[anchor] * op.rows // width
