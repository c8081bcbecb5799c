"""The calls on which a pipeline is explored and proved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, product
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import Node

from patcher.capture.attributes import changed_leaves, snapshot
from patcher.capture.drift import run_without_drift
from patcher.capture.leftovers import Leftovers, state_finding
from patcher.capture.pipelines.path import Path
from patcher.capture.pipelines.reach import Reach
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back, watching_writes
from patcher.errors import ExportError, UsageError
from patcher.graph.host_calls import HostCall
from patcher.report.findings import Origin
from patcher.runtime.pipelines import CHOICE, NUMBER, TEXT, place_among
from patcher.runtime.schedule import Argument
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.subject import Subject
from patcher.tasks.pipeline.entries import Bound, Entry, Values
from patcher.verify.fresh import Spread, draw, vocabulary_sizes
from patcher.verify.trials import as_arrays, model_failure_explained

_MOST_COMBINATIONS = 64
_TEXTS = "Größe, naïve: 2 cats  &\t東京!", "", "a"
_FAR = 100  # times an example's largest value, which puts it past any threshold


@dataclass(eq=False)
class Case:
    label: str
    values: Values
    is_needed: bool = False  # else the files may refuse it
    is_probe: bool = False  # of use only if it shows the way for a count of 0 or 1
    seed: int = 0
    expected: list[np.ndarray] = field(default_factory=list)


def combination_of(values: Values, arguments: Sequence[Argument]) -> tuple[Any, ...]:
    chosen = (x for x in arguments if x.dtype == CHOICE)
    return (*(place_among(x.choices or (), values[x.name]) for x in chosen),)


def needed_cases(entry: Entry, arguments: Sequence[Argument], root: Reach) -> list[Case]:
    """The examples, and one of them again for each other combination of choices."""
    cases = [
        _answered(
            Case("the example" if n == 1 else f"example {n}", x, True, seed=n), entry, root, n == 1
        )
        for n, x in enumerate(entry.examples, 1)
    ]
    chosen = [x for x in arguments if x.dtype == CHOICE]
    if (total := np.prod([len(x.choices or ()) for x in chosen])) > _MOST_COMBINATIONS:
        names = ", ".join(x.name for x in chosen if len(x.choices or ()) > 1)
        raise UsageError(f"{names} have {total} combinations, and at most {_MOST_COMBINATIONS} can")
    shown = {combination_of(x, arguments) for x in entry.examples}
    for values in product(*(x.choices or () for x in chosen)):
        changed = {x.name: value for x, value in zip(chosen, values, strict=True)}
        if combination_of(changed, arguments) not in shown:
            label = ", ".join(f"{x.name} = {changed[x.name]!r}" for x in chosen)
            cases.append(_on_any_example(f"an example with {label}", changed, entry, root))
    return cases


def _on_any_example(label: str, changed: Values, entry: Entry, root: Reach) -> Case:
    *others, last = (Case(label, example | changed, True) for example in entry.examples)
    return next((x for x in others if is_answered(x, entry, root)), None) or _answered(
        last, entry, root
    )


def _answered(case: Case, entry: Entry, root: Reach, is_first: bool = False) -> Case:
    """It raises with the cause, such as an input of the wrong shape."""
    subject = Bound(entry, case.values, root, case.seed)
    with model_failure_explained(subject, subject.examples[0], case.label), rolled_back(root):
        run = _run_without_state if is_first else run_reference
        case.expected = as_arrays(run(subject, subject.examples[0]))
    return case


def _run_without_state(subject: Subject, inputs: list[Tensor]) -> list[Tensor]:
    """If a call changes the pipeline's objects, the next must not read what it has left."""
    leftovers, before = Leftovers(subject), snapshot(subject.root)
    with watching_writes() as is_written:
        first = leftovers.run(inputs, partial(run_without_drift, carries_state=False))
    first = [torch.from_numpy(x) for x in as_arrays(first)]  # which are no leftovers
    if changed_leaves(before, snapshot(subject.root), is_written):
        pairs = zip(as_arrays(first), as_arrays(leftovers.run(inputs)), strict=True)
        if not all(np.array_equal(a, b, a.dtype.kind == "f") for a, b in pairs):
            raise ExportError([state_finding(Origin())])
    return first


def is_answered(case: Case, entry: Entry, root: Reach) -> bool:
    """False for inputs outside the model's domain."""
    subject = Bound(entry, case.values, root, case.seed)
    try:
        with rolled_back(root):
            case.expected = case.expected or as_arrays(run_reference(subject, subject.examples[0]))
    except Exception as error:
        raise_if_out_of_memory(error)
        return False
    return not any(np.isnan(x).any() for x in case.expected)


def _selects(node: Node) -> bool:
    return isinstance(node.target, HostCall) and node.target.function in ("count", "size", "read")


class OtherCases:
    """Inputs that the user did not show, the most telling first."""

    def __init__(
        self, entry: Entry, arguments: Sequence[Argument], needed: Sequence[Case], root: Reach
    ) -> None:
        self._entry, self._arguments, self._needed, self._root = entry, arguments, needed, root
        self._rng, self._seeds = np.random.default_rng(0), count(len(needed) + 1)

    def fresh(self, path: Path) -> Iterator[Case]:
        rows = dict(zip(path.names, vocabulary_sizes(path.program), strict=True))
        first, last = self._needed[0].values, self._entry.examples[-1]
        sized = [x for x in self._arguments if "?" in (x.shape or ())]
        for number, example in enumerate((first, last)):
            yield from self._fresh("random inputs", example, {}, rows, number)
            for shapes in self._other_shapes(sized, number) if sized else ():
                label = f"random inputs of shapes {[*shapes.values()]}"
                yield from self._fresh(label, example, shapes, rows, 2)

    def for_other_paths(self, path: Path) -> Iterator[Case]:
        yield from self._past_conditions(path)
        if any(map(_selects, path.program.graph.nodes)):
            yield from self._probes(self._needed[0].values)

    def _fresh(
        self, label: str, example: Values, shapes: Values, rows: Values, number: int
    ) -> Iterator[Case]:
        for spread in Spread:
            values = dict(example)
            for each in self._arguments:
                x, name = example[each.name], each.name
                if isinstance(x, Tensor):
                    values[name] = draw(x, shapes.get(name, x.shape), rows[name], spread, self._rng)
                elif each.dtype == NUMBER:
                    shown = [other[name] for other in self._entry.examples]
                    values[name] = float(self._rng.uniform(min(shown), max(shown)))
                elif each.dtype == TEXT:
                    values[name] = _TEXTS[number]
            case = Case(label, values, seed=next(self._seeds))
            if is_answered(case, self._entry, self._root):
                yield case
                return

    def _other_shapes(self, sized: Sequence[Argument], number: int) -> Iterator[Values]:
        """A step beyond the examples keeps any multiple that they are of. The others need not."""
        rules: Any = (
            [lambda low, high: 2 * high - low, lambda low, high: high + 3],
            [
                lambda low, high: max(2 * low - high, low // 2, 1),
                lambda low, high: (low + high) // 2 + 1,
            ],
        )
        for rule in rules[number]:
            shapes = {
                x.name: [other[x.name].shape for other in self._entry.examples] for x in sized
            }
            yield {
                name: [
                    rule(min(n), max(n)) if len(set(n)) > 1 else n[0]
                    for n in zip(*each, strict=True)
                ]
                for name, each in shapes.items()
            }

    def _past_conditions(self, path: Path) -> Iterator[Case]:
        """With a float on the other side of a branch, such as a guidance scale below 1."""
        for condition in path.conditions:
            if len(symbols := condition.free_symbols) == 1 and (name := path.floats.get(*symbols)):
                bounds = [float(x) for x in condition.atoms(sympy.Number)]
                values = (x * factor for factor in (0.5, 2, 1) for x in (*bounds, 1.0, 0.0, -1.0))
                value = next((x for x in values if not condition.subs(*symbols, x)), None)
                for case in self._needed if value is not None else ():
                    yield Case(f"{case.label} with {name} = {value:g}", case.values | {name: value})

    def _probes(self, example: Values) -> Iterator[Case]:
        """Inputs that may leave nothing to select."""
        floats = [
            name for name, x in example.items() if torch.is_tensor(x) and x.is_floating_point()
        ]
        for factor in (0, -1, 1, -_FAR, _FAR) if floats else ():
            values = {
                x: torch.full_like(example[x], factor * example[x].abs().max()) for x in floats
            }
            yield Case("inputs that are the same everywhere", example | values, is_probe=True)
