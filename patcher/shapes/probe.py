"""Tries a model on inputs that are only shapes and dtypes."""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.capture.capture import CaptureError, capture
from patcher.errors import ExportError
from patcher.graph.ir import Program
from patcher.graph.sizes import expression_of
from patcher.graph.types import TensorType
from patcher.report.findings import Finding
from patcher.sources.example_values import example_values
from patcher.sources.subject import Subject

Types = tuple[TensorType, ...]
Axis = tuple[int, int]  # an input, and one of its axes

_LARGEST = 1 << 31


@dataclass(frozen=True)
class Failure:
    finding: Finding
    progress: int  # how many calls went well
    operator: Any  # None if the model's own Python raised the error
    operands: list[list[sympy.Basic]]  # their shapes
    guards: list[sympy.Basic]  # what was last found true of the sizes
    sizes: dict[Axis, sympy.Basic]  # a symbol, or what the model has since tied it to


class Probe:
    """Runs on fake tensors. Values are computed only where the model reads them, or if `real`."""

    def __init__(self, subject: Subject, real: bool = False) -> None:
        self.subject, self.count, self._real = subject, 0, real
        self._failures: dict[Types, Failure | None] = {}

    def accepts(self, types: Types) -> bool:
        return self.failure(types) is None

    def failure(self, types: Types) -> Failure | None:
        if types not in self._failures:
            outcome = self.run(types)
            self._failures[types] = outcome if isinstance(outcome, Failure) else None
        return self._failures[types]

    def symbolic_failure(self, types: Types) -> Failure | None:
        """With a symbol for each size, which shows where the sizes at fault come from."""
        axes = [(i, d) for i, each in enumerate(types) for d, n in enumerate(each.shape) if n > 1]
        outcome, plain = self.run(types, axes), self.failure(types)
        # Symbols can trip up code that numbers get through.
        if (
            plain
            and isinstance(outcome, Failure)
            and outcome.finding.origin == plain.finding.origin
        ):
            return replace(outcome, finding=plain.finding)
        return plain

    def run(self, types: Types, axes: list[Axis] | None = None) -> Program | Failure:
        self.count += 1
        try:
            return capture(self.subject, self.inputs(types), (), axes or [], not self._real).program
        except CaptureError as error:
            sizes, (op, shapes) = error.program.sizes, error.call
            return Failure(
                error.findings[0],
                len(error.program.graph.nodes),
                op,
                [[expression_of(size) for size in shape] for shape in shapes],
                list(sizes.recent_guards),
                {axis: sizes.current(symbol) for axis, symbol in sizes.symbols.items()},
            )
        except ExportError as error:
            return Failure(error.findings[0], 0, None, [], [], {})

    def inputs(self, types: Types) -> list[Tensor]:
        rows = zip(self.subject.names, self.subject.examples[0], types, strict=True)
        return [
            x if TensorType.of(x) == wanted else self._made_up(n, wanted) for n, x, wanted in rows
        ]

    def _made_up(self, name: str, wanted: TensorType) -> Tensor:
        if self._real or torch.Size(wanted.shape).numel() < 1 << 16:
            return example_values(name, wanted, "positive", 2)
        return torch.ones((), dtype=wanted.dtype).expand(wanted.shape)  # which takes no memory


def types_of(tensors: list[Tensor]) -> Types:
    return tuple(map(TensorType.of, tensors))


def with_sizes(types: Types, sizes: dict[Axis, int]) -> Types:
    return tuple(
        replace(each, shape=tuple(sizes.get((i, d), n) for d, n in enumerate(each.shape)))
        for i, each in enumerate(types)
    )


def is_sane(types: Types) -> bool:
    shapes = [each.shape for each in types]
    return all(min(s, default=1) > 0 and torch.Size(s).numel() < _LARGEST for s in shapes)
