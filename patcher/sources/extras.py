"""Inputs and outputs that a graph has beyond the model's own, and that the loader hides."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from patcher.graph.sizes import Sizes
from patcher.runtime.manifest import COUNT


@dataclass(frozen=True)
class Extra:
    name: str
    role: str  # as the manifest has it
    about: str = ""


class Extension(Protocol):
    """Makes one impure part of a model, such as its state, pass through inputs and outputs."""

    @property
    def inputs(self) -> Sequence[Extra]: ...

    @property
    def outputs(self) -> Sequence[Extra]: ...

    def around_call(self, inputs: Sequence[Tensor]) -> AbstractContextManager[list[Tensor]]:
        """The list has the outputs once the block has ended."""


@dataclass(frozen=True)
class Padding:
    """Gives results whose sizes follow values the shapes that the graph has, and their counts."""

    sizes: Sizes
    shapes: Mapping[int, Sequence[Any]]  # by the result's place
    first: int  # the place of the first count

    inputs = ()

    @property
    def outputs(self) -> list[Extra]:
        return [Extra(f"count.{place}", COUNT, f"out{place}") for place in self.shapes]

    def around_call(self, inputs: Sequence[Tensor]) -> AbstractContextManager[list[Tensor]]:
        return nullcontext([])

    def applied(self, results: list[Tensor], inputs: Sequence[Sequence[int]]) -> list[Tensor]:
        counts = [torch.tensor(results[n].shape) for n in self.shapes]
        binding = self.sizes.bind(inputs)
        for place, shape in self.shapes.items():
            real = results[place]
            results[place] = results[place].new_zeros(self.sizes.resolve(shape, binding))
            if real.numel():  # an empty result often has fewer axes
                results[place][tuple(map(slice, real.shape))] = real
        return [*results[: self.first], *counts, *results[self.first :]]
