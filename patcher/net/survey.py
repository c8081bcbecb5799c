"""What one run shows of each blob, in a few hundred numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from patcher.net.limits import value_problem

_SAMPLES = 256


@dataclass(frozen=True)
class BlobSummary:
    shape: tuple[int, ...]  # with the batch first
    sample: np.ndarray
    fp16_problem: str

    @staticmethod
    def of(values: np.ndarray) -> "BlobSummary":
        return BlobSummary(values.shape, sample_of(values.ravel()), value_problem(values))


Survey = Mapping[str, BlobSummary]


def sample_of(values: np.ndarray) -> np.ndarray:
    """The same scattered places of any flat array of this size."""
    places = np.arange(_SAMPLES) * 2_654_435_761 % max(values.size, 1)
    return np.asarray(values[places] if values.size else places, np.float32)


def shapes_in(survey: Survey) -> dict[str, tuple[int, ...]]:
    return {blob: summary.shape for blob, summary in survey.items()}
