"""The one interface of everything that runs a converted model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

Arrays = Sequence[np.ndarray]


class Runner(Protocol):
    @property
    def name(self) -> str:
        """As in "in NAME, the output is off"."""

    def run(self, trials: Sequence[Arrays]) -> list[list[np.ndarray]]:
        """The outputs for each list of the model's own inputs. A crash raises `ExportError`."""
