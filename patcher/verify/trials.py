"""Inputs, each with what the unpatched model makes of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patcher.capture.origins import Locator
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.errors import ExportError, summarize
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import Binding
from patcher.report.findings import Finding
from patcher.shapes.diagnosis import diagnose
from patcher.sources.structure import tensors_in
from patcher.sources.subject import HALF_PRECISION, Subject, shapes_of
from patcher.verify.fresh import Spread, draw, vocabulary_sizes
from patcher.verify.graph_judge import GraphJudge

FRESH_TRIALS = 3
_DRAWS_PER_SPREAD = 3

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Trial:
    label: str
    inputs: list[Tensor]
    expected: list[np.ndarray]
    judge: GraphJudge | None = None  # a test set uses it for its other trials too

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x.numpy() for x in self.inputs]


def as_arrays(result: object) -> list[np.ndarray]:
    tensors = [x.float() if x.dtype in HALF_PRECISION else x for x in tensors_in(result)]
    return [tensor.numpy(force=True).copy() for tensor in tensors]


def example_trials(subject: Subject) -> list[Trial]:
    trials = []
    for number, inputs in enumerate(subject.examples, 1):
        label = "the example" if number == 1 else f"example {number}"
        try:
            with rolled_back(subject.root):
                trials.append(Trial(label, inputs, as_arrays(run_reference(subject, inputs))))
        except Exception as error:
            shapes = ", ".join(
                f"{n} {list(x.shape)}" for n, x in zip(subject.names, inputs, strict=True)
            )
            finding = Finding(
                "model-failed",
                f"the model fails in PyTorch on {label} ({shapes})",
                origin=Locator(subject.root).of_error(error),
                why=summarize(error),
                next="check the inputs' order, shapes and dtypes",
            )
            raise ExportError(
                [diagnose(subject, inputs, is_second=number > 1) or finding]
            ) from error
    return trials


class FreshTrials:
    """The same draws on every run. The model keeps its state between them, as it would in use."""

    def __init__(self, subject: Subject, program: Program, example: Trial) -> None:
        self._subject, self._sizes, self._example = subject, program.sizes, example
        self._program, self._judge = program, GraphJudge(program)
        self._vocabularies = vocabulary_sizes(program)
        self._rng = np.random.default_rng(0)

    def draw_inputs(self, shapes: Shapes, spread: Spread = Spread.WIDE) -> list[Tensor]:
        rows = zip(self._example.inputs, shapes, self._vocabularies, strict=True)
        return [draw(x, shape, vocabulary, spread, self._rng) for x, shape, vocabulary in rows]

    def run(self) -> list[Trial]:
        own_shapes = shapes_of(self._example.inputs)
        with rolled_back(self._subject.root):
            found = [self._trial("fresh inputs", own_shapes) for _ in range(FRESH_TRIALS)]
            for candidates in self._other_shapes():
                attempts = (self._trial(f"fresh inputs of shapes {s}", s) for s in candidates)
                found.append(next(filter(None, attempts), None))
        if not any(found):
            finding = Finding(
                "unverifiable",
                "the model rejects every input but the example, so nothing can be proved",
                next="give an example with typical values",
            )
            raise ExportError([finding])
        return [trial for trial in found if trial]

    def at_sizes(self, binding: Binding) -> Trial | None:
        """None if the model does not take these dynamic sizes."""
        shapes = shapes_at(self._program, binding)
        with rolled_back(self._subject.root):
            return self._trial(f"fresh inputs of shapes {shapes}", shapes)

    def _trial(self, label: str, shapes: Shapes) -> Trial | None:
        for spread in Spread:
            for _ in range(_DRAWS_PER_SPREAD):
                inputs = self.draw_inputs(shapes, spread)
                try:
                    expected = as_arrays(run_reference(self._subject, inputs))
                except Exception:  # outside the model's domain
                    continue
                if not any(map(_has_new_nan, expected, self._example.expected)):
                    return Trial(label, inputs, expected, self._judge)
        return None

    def _other_shapes(self) -> list[Iterator[Shapes]]:
        """Candidates between the two examples and beyond them.

        They lie on the line through the examples, which keeps tied sizes tied.
        """
        if not self._subject.dynamic_axes:
            return []
        first, second = map(shapes_of, self._subject.examples[:2])
        steps = math.gcd(*(second[i][d] - first[i][d] for i, d in self._subject.dynamic_axes))
        between = sorted(range(1, steps), key=lambda step: abs(step - steps // 2 - 0.75))
        beyond = [steps + 1, steps + 2, steps + 4, 2 * steps, -1, -steps]
        return [self._on_line(first, second, steps, places) for places in (between, beyond)]

    def _on_line(
        self, first: Shapes, second: Shapes, steps: int, places: list[int]
    ) -> Iterator[Shapes]:
        for place in places:
            shapes = [
                tuple(a + (b - a) * place // steps for a, b in zip(start, end, strict=True))
                for start, end in zip(first, second, strict=True)
            ]
            binding = self._sizes.bind(shapes)
            if min(binding.values()) > 1 and not self._sizes.violated(binding):
                yield shapes


def shapes_at(program: Program, binding: Binding) -> Shapes:
    return [program.sizes.resolve(type_of(node).shape, binding) for node in program.inputs]


def _has_new_nan(values: np.ndarray, example: np.ndarray) -> bool:
    return bool(np.isnan(values).any() and not np.isnan(example).any())
