"""Makes what `forward` keeps in its modules pass through inputs and outputs instead."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from patcher.capture.attributes import Attribute, Snapshot, Value, changed_leaves, snapshot
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back, watching_writes
from patcher.runtime.manifest import STATE
from patcher.sources.extras import Extra
from patcher.sources.subject import Subject


@dataclass(frozen=True)
class Cell:
    """A tensor or a number in an attribute, which every call changes."""

    attribute: Attribute
    place: int  # among the attribute's leaves
    name: str
    examples: list[Tensor]  # its value after a call on each example
    initial: Tensor | None  # None for zeros, which also stand in for a state made on first use
    grows: bool
    is_steady: bool  # a second call on the same input leaves it as it is
    start: float | None = None  # of a Python float, in full precision
    is_double: bool = False  # the model keeps more bits of it than ncnn can
    step: float | None = None  # if set, the cell counts calls, and the model sees that many steps

    def as_clock(self, step: float) -> "Cell":
        """A sum of steps would drift in float32, where their count is exact."""
        counts = [torch.ones_like(x, dtype=torch.int64) for x in self.examples]
        return replace(self, step=step, examples=counts, initial=None)

    def seen_by_model(self, carried: Tensor) -> Tensor:
        return carried if self.step is None else carried * self.step + (self.start or 0)


@dataclass(frozen=True)
class CarriedState:
    """Each call starts from the model as one call leaves it, but for the cells."""

    warmed_up: Mapping[Attribute, Value]
    cells: Sequence[Cell]

    @property
    def inputs(self) -> list[Extra]:
        return [Extra(f"state.{cell.name}", STATE, f"next.{cell.name}") for cell in self.cells]

    @property
    def outputs(self) -> list[Extra]:
        return [Extra(extra.about, STATE) for extra in self.inputs]

    def only(self, places: Collection[int]) -> "CarriedState":
        return replace(self, cells=[cell for i, cell in enumerate(self.cells) if i in places])

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        pairs = zip(self.cells, inputs, strict=True)
        given = {(cell.attribute, cell.place): cell.seen_by_model(x) for cell, x in pairs}
        for attribute, value in self.warmed_up.items():
            leaves = [given.get((attribute, i), x) for i, x in enumerate(value.copy().leaves)]
            _assign(attribute, value.rebuilt(leaves))
        outputs: list[Tensor] = []
        yield outputs
        for cell, before in zip(self.cells, inputs, strict=True):
            now = Value.of(getattr(cell.attribute.owner, cell.attribute.name))
            after = before if cell.grows else _as_tensor(now.leaves[cell.place])
            outputs.append(after.clone() if cell.step is None else before + 1)


def find_state(subject: Subject) -> CarriedState:
    """Every candidate: whatever a second call writes. Not all of them reach an output."""
    runs = [_two_calls(subject, example) for example in subject.examples]
    (start, first, second), by_first, by_second = runs[0]
    cells = []
    for attribute, places in by_second.items():
        old, new = first.get(attribute, Value([None])), second[attribute]
        for place in (i for i in places if type(old.leaves[i]) is not bool):
            if not isinstance(old.leaves[place], Tensor | int | float):
                continue
            examples = [_as_tensor(values[1][attribute].leaves[place]) for values, *_ in runs]
            later = _like(new, old, place)
            initial = _like(start.get(attribute), old, place)
            leaf, at_start = old.leaves[place], start.get(attribute, Value([]))
            is_double = type(leaf) is float or getattr(leaf, "dtype", None) == torch.float64
            is_clock = type(leaf) is float and initial is not None
            cells.append(
                Cell(
                    attribute,
                    place,
                    attribute.path if old.spec is None else f"{attribute.path}.{place}",
                    examples,
                    initial if initial is not None and initial.any() else None,
                    grows=later is None,
                    is_steady=later is not None and torch.equal(later, examples[0]),
                    start=float(at_start.leaves[place]) if is_clock else None,
                    is_double=is_double,
                )
            )
    return CarriedState(
        {key: first[key] for key in {**by_first, **by_second} if key in first}, cells
    )


def _two_calls(
    subject: Subject, example: Sequence[Tensor]
) -> tuple[list[Snapshot], dict[Attribute, list[int]], dict[Attribute, list[int]]]:
    """Copies of what changed, before and after each call, and what each call changed."""
    changes, values = [], []
    with rolled_back(subject.root):
        before = snapshot(subject.root)
        start = before
        for _ in range(2):
            with watching_writes() as is_written:
                run_reference(subject, example)
            after = snapshot(subject.root)
            changes.append(changed_leaves(before, after, is_written))
            values.append({key: after[key].copy() for each in changes for key in each})
            before = after
    at_start = {key: start[key].copy() for key in values[-1] if key in start}
    return [at_start, at_start | values[0], values[1]], *changes  # type: ignore[return-value]


def _like(value: Value | None, model: Value, place: int) -> Tensor | None:
    """The leaf of `value` at that place, if it has the form of the one in `model`."""
    if value is None or value.spec != model.spec:
        return None
    if not isinstance(value.leaves[place], Tensor | int | float):
        return None
    leaf, wanted = (_as_tensor(each.leaves[place]) for each in (value, model))
    return leaf.to(wanted.dtype) if leaf.shape == wanted.shape else None


def _as_tensor(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else torch.tensor(leaf)


def _assign(attribute: Attribute, value: Any) -> None:
    """A parameter can only be replaced by another, so it is written in place."""
    if isinstance(present := getattr(attribute.owner, attribute.name, None), nn.Parameter):
        present.copy_(value)
    elif isinstance(attribute.owner, torch.jit.ScriptModule) and isinstance(present, Tensor):
        present.copy_(value)  # since a script module's attributes are not rolled back
    else:
        setattr(attribute.owner, attribute.name, value)
