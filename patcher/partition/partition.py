"""The stage that turns recorded paths into blocks and their steps."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from torch import nn

from patcher.graph.host_calls import Claim
from patcher.partition.cutting import Block, cut
from patcher.partition.lines import lines_of
from patcher.partition.replay import Replay
from patcher.partition.rolling import rolled
from patcher.partition.tape import Op, Tape
from patcher.partition.writing import Store, steps_of
from patcher.runtime.schedule import Step


@dataclass(frozen=True)
class Partition:
    graphs: dict[str, Replay]  # by name, in the order of their first calls
    steps: list[list[Step]]  # for each tape
    work: list[int]  # the same, in multiply-adds
    store: Store
    claims: list[Claim]  # of the loops


def partition(
    tapes: Sequence[Tape],
    outputs: Sequence[list[str]],
    root: nn.Module,
    by_shape: bool,
    at_phases: bool,
) -> Partition:
    """With `by_shape`, calls at different fixed sizes do not share a graph."""
    tapes, blocks = cut(tapes, by_shape, at_phases)
    readers: dict[object, list[Op]] = defaultdict(list)
    for op in (op for tape in tapes for op in tape.ops):
        for operand in op.reads():
            readers[operand].append(op)
    starts = {
        run[0]: (replay, number)
        for replay in (Replay(block, readers) for block in blocks)
        for number, run in enumerate(replay.block.runs)
    }
    paths, names = {id(x): path for path, x in root.named_modules()}, dict[Replay, str]()
    called = [[starts[op][0] for op in tape.ops if op in starts] for tape in tapes]
    for replay in dict.fromkeys(replay for each in called for replay in each):
        name = _name_of(replay.block, paths)
        numbered = (f"{name}{n if n > 1 or name == 'glue' else ''}" for n in count(1))
        names[replay] = next(x for x in numbered if x.lower() not in map(str.lower, names.values()))
    store, claims = Store(), list[Claim]()
    steps = [
        steps_of(rolled(lines_of(tape, starts), claims), each, names, store)
        for tape, each in zip(tapes, outputs, strict=True)
    ]
    work = [sum(replay.block.work for replay in each) for each in called]
    return Partition({name: replay for replay, name in names.items()}, steps, work, store, claims)


def _name_of(block: Block, paths: Mapping[int, str]) -> str:
    """After the innermost of the modules that have the most of it. It goes into a file's name."""
    if not block.weights:
        return "glue"
    shares = Counter(paths.get(id(call.module)) for op in block.runs[0] for call in op.scope)
    del shares[None]
    path = max(reversed(shares), key=shares.__getitem__, default="") or ""
    words = re.sub(r"^(model\.)+", "", path).split(".")[-3:]
    return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(words)).strip("_")[:48] or "model"
