"""Writes lines as the steps of a manifest, with the constants that they read."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from patcher.partition.lines import Line, is_computed
from patcher.partition.replay import Replay
from patcher.partition.rolling import Loop
from patcher.partition.tape import Value
from patcher.runtime.schedule import Call, Host, Operand, Repeat, Step

_ALIGNMENT = 16


class Store:
    """The constants of every path, by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Hashable, str] = {}

    def name_of(self, constant: Value | tuple[Any, ...]) -> str:
        """A tuple is a table, with a row for each round."""
        if constant not in self._names:
            self._names[constant] = name = f"${len(self._names)}"
            rows: Any = constant if isinstance(constant, tuple) else [constant]
            array = np.stack(
                [x.constant.numpy(force=True) if hasattr(x, "constant") else x for x in rows]
            )
            self.arrays[name] = array if isinstance(constant, tuple) else np.asarray(array[0])
        return self._names[constant]

    def write(self, path: Path) -> dict[str, dict[str, Any]]:
        """Returns where each is, for the manifest."""
        places = {}
        with path.open("wb") as file:
            for name, x in self.arrays.items():
                places[name] = {"offset": file.tell(), "shape": [*x.shape], "dtype": x.dtype.name}
                file.write(x.tobytes() + bytes(-x.nbytes % _ALIGNMENT))
        return places


def steps_of(
    lines: Sequence[Line], outputs: list[str], graphs: Mapping[Replay, str], store: Store
) -> list[Step]:
    """The last line takes the outputs."""
    names, numbers = dict[Any, Operand](), count()

    def named(operand: Any) -> Any:
        if isinstance(operand, Value) and operand.name:
            return operand.name
        if not is_computed(operand):
            return store.name_of(operand) if isinstance(operand, Value) else operand
        if operand not in names:
            names[operand] = f"%{next(numbers)}"
        return names[operand]

    def step(line: Line) -> Step:
        takes, work = [*map(named, line.takes)], line.work
        if isinstance(work, Replay):
            return Call(graphs[work], takes, [*map(named, line.gives)])
        if not isinstance(work, Loop):
            constants = [*work.constants, *filter(None, [work.claim])]
            return Host(work.function, takes, [*map(named, line.gives)], constants)
        names.update(zip(work.given, takes[1:], strict=True))
        is_indexed = any(work.index in x.takes for x in work.body)
        return Repeat(
            times=takes[0],
            index=named(work.index) if is_indexed else None,
            table={named(x): store.name_of((*rows,)) for x, rows in work.table.items()} or None,
            carried={named(x): [*map(named, pair)] for x, pair in work.carried.items()} or None,
            steps=[*map(step, work.body)],
            gathered={named(x): [*map(named, each)] for x, each in work.gathered.items()} or None,
        )

    return [*map(step, lines[:-1]), Host("same", [*map(named, lines[-1].takes)], outputs)]
