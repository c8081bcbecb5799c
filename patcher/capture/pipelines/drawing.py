"""A pipeline's noise. The model draws it from the same stream as the loader does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.capture.noise import Drawing
from patcher.runtime.noise import Random

_UNSEEDED = 0x5EED_0BAD_5EED  # a generator that has another seed at a draw got it from the model


@contextmanager
def drawing(
    generators: Sequence[torch.Generator], noise: Callable[[str, Sequence[Any]], Tensor]
) -> Iterator[None]:
    """A draw that the model seeds itself is the same in every call, and stays as it is."""
    with ExitStack() as undo:
        for generator in (torch.default_generator, *generators):
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(_UNSEEDED)
        with Drawing(lambda _, *asked: noise(*asked), lambda _, x: x.initial_seed() != _UNSEEDED):
            yield


@dataclass(frozen=True)
class Seeded:
    """Extends a subject, so that each of its calls meets the noise of this seed."""

    seed: int
    generators: Sequence[torch.Generator]

    inputs = outputs = ()

    def stream(self) -> Callable[[str, Sequence[int]], Tensor]:
        random = Random(self.seed)
        return lambda *asked: torch.from_numpy(random.draw(*asked))

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        with drawing(self.generators, self.stream()):
            yield []
