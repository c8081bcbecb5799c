"""Inputs and outputs that a graph has beyond the model's own, and that the loader hides."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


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
