"""Inputs, each with what the unpatched model makes of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from patcher.capture.drift import run_without_drift
from patcher.capture.leftovers import Leftovers
from patcher.capture.origins import Locator
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.errors import ExportError, summarize
from patcher.graph.claims import broken_claim
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import Binding
from patcher.report.findings import Finding
from patcher.report.progress import counting
from patcher.shapes.diagnosis import diagnose
from patcher.sources.half_models import HALF_PRECISION
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject, shapes_of
from patcher.toolchain.process import survives
from patcher.verify.fresh import (
    Spread,
    draw,
    draw_by_column,
    inputs_of_compiled_operators,
    is_table,
    vocabulary_sizes,
    with_steps,
)
from patcher.verify.graph_judge import GraphJudge
from patcher.verify.size_picker import SizePicker

FRESH_TRIALS = 3
_DRAWS_PER_SPREAD = 3
_MOST_OTHER_SIZES = 4

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Trial:
    label: str
    inputs: list[Tensor]
    expected: list[np.ndarray]
    judge: GraphJudge | None = None  # a test set uses it for its other trials too
    # By output, for those whose phase is set by rounding: the tolerance for their spectra.
    sounds: Mapping[int, float] = field(default_factory=dict)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x.numpy() for x in self.inputs]


def as_arrays(result: object) -> list[np.ndarray]:
    tensors = [x.float() if x.dtype in HALF_PRECISION else x for x in tensors_in(result)]
    return [tensor.numpy(force=True).copy() for tensor in tensors]


def example_trials(subject: Subject, carries_state: bool = True) -> list[Trial]:
    trials = []
    for number, inputs in enumerate(subject.examples, 1):
        label = "the example" if number == 1 else f"example {number}"
        watched = partial(run_without_drift, carries_state=carries_state)
        with model_failure_explained(subject, inputs, label), rolled_back(subject.root):
            result = (watched if number == 1 else run_reference)(subject, inputs)
            trials.append(Trial(label, inputs, as_arrays(result)))
    return trials


@contextmanager
def model_failure_explained(subject: Subject, inputs: list[Tensor], label: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        pairs = zip(subject.names, inputs, strict=True)
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in pairs)
        finding = Finding(
            "model-failed",
            f"the model fails in PyTorch on {label} ({shapes})",
            origin=Locator(subject.root).of_error(error),
            why=summarize(error),
            next="check the inputs' order, shapes and dtypes",
        )
        is_second = inputs is not subject.examples[0]
        found = diagnose(subject, inputs, is_second=is_second) if inputs else None
        raise ExportError([found or finding]) from error


class FreshTrials:
    """The same draws on every run. The model keeps its state between them, as it would in use."""

    def __init__(self, subject: Subject, program: Program, example: Trial) -> None:
        self._subject, self._sizes, self._example = subject, program.sizes, example
        self._program, self._judge = program, GraphJudge(program)
        self._vocabularies = vocabulary_sizes(program)
        self._unchecked = inputs_of_compiled_operators(program)
        self._rng, self._done = np.random.default_rng(0), 0

    def draw_inputs(self, shapes: Shapes, spread: Spread = Spread.WIDE) -> list[Tensor]:
        rows = zip(self._example.inputs, shapes, self._vocabularies, strict=True)
        return [
            draw_by_column(x, shape, self._rng)
            if place in self._unchecked and is_table(x) and x.shape[-1] == shape[-1]
            else draw(x, shape, vocabulary, spread, self._rng)
            for place, (x, shape, vocabulary) in enumerate(rows)
        ]

    def run(self) -> list[Trial]:
        own_shapes, is_dynamic = shapes_of(self._example.inputs), bool(self._sizes.free_symbols)
        with rolled_back(self._subject.root), counting(lambda: self._done):
            leftovers = Leftovers(self._subject)
            found = [
                self._trial("random inputs", own_shapes, leftovers.run, on_steps=number == 1)
                for number in range(FRESH_TRIALS - is_dynamic)
            ]
            found += self._at_other_sizes() if is_dynamic else []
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
        with rolled_back(self._subject.root):
            return self._sized_trial(binding)

    def _sized_trial(self, binding: Binding) -> Trial | None:
        shapes = shapes_at(self._program, binding)
        return self._trial(
            f"random inputs of shapes {shapes}", shapes, partial(run_reference, self._subject)
        )

    def _trial(
        self,
        label: str,
        shapes: Shapes,
        run: Callable[[list[Tensor]], object],
        on_steps: bool = False,
    ) -> Trial | None:
        for spread, attempt in product(Spread, range(_DRAWS_PER_SPREAD)):
            inputs = self.draw_inputs(shapes, spread)
            if self._subject.is_piece and attempt == _DRAWS_PER_SPREAD - 1:  # they may be places
                inputs = [x if x.is_floating_point() else torch.zeros_like(x) for x in inputs]
            if on_steps and attempt == 0 and not self._unchecked:
                inputs = [with_steps(x, self._rng) for x in inputs]
            if inputs and all(map(torch.equal, inputs, self._example.inputs)):
                continue
            if self._unchecked and not survives(partial(self._run_alone, inputs)):
                continue
            try:
                if broken_claim(self._program, inputs):
                    continue
                expected = as_arrays(run(inputs))
            except ExportError:
                raise
            except Exception as error:  # outside the model's domain
                if shapes == shapes_of(self._example.inputs):
                    raise_if_out_of_memory(error)
                continue
            if not any(map(_has_new_nan, expected, self._example.expected)):
                self._done += 1
                return Trial(label, inputs, expected, self._judge)
        return None

    def _run_alone(self, inputs: list[Tensor]) -> None:
        torch.set_num_threads(1)  # a forked process has lost the others
        run_reference(self._subject, inputs)

    def _at_other_sizes(self) -> list[Trial]:
        """Sizes that are equal in the examples become one, unless a trial had them apart."""
        examples = [self._sizes.bind(shapes_of(inputs)) for inputs in self._subject.examples]
        picker = SizePicker(self._program, examples)
        if bound := picker.equal_pairs(tried=False):
            self._sizes.equate(bound)
            picker = SizePicker(self._program, examples)
        trials: list[Trial] = []
        for _ in range(2 * _MOST_OTHER_SIZES):
            if len(trials) == _MOST_OTHER_SIZES or not (binding := picker.pick()):
                break
            trial = self._sized_trial(binding)
            picker.note(binding, is_accepted=trial is not None)
            trials += [trial] if trial else []
        self._sizes.equate(picker.equal_pairs(tried=True))
        return trials


def shapes_at(program: Program, binding: Binding) -> Shapes:
    return [program.sizes.resolve(type_of(node).shape, binding) for node in program.inputs]


def _has_new_nan(values: np.ndarray, example: np.ndarray) -> bool:
    return bool(np.isnan(values).any() and not np.isnan(example).any())
