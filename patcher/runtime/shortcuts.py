"""Work that the runtime does faster than the graph, which is complete without it.

ncnn computes only the blobs that it has not been given. So a shortcut extracts a few blobs, and
feeds one that many layers would have made.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ncnn
import numpy as np

from .errors import PatcherError


@dataclass(frozen=True)
class Shortcut:
    kind: str
    takes: list[str]  # blobs
    gives: str
    constants: list[Any] = field(default_factory=list)

    def take(self, extractor: Any) -> None:
        given = [_extracted(extractor, blob) for blob in self.takes]
        _feed(extractor, self.gives, _KINDS[self.kind](extractor, *given, *self.constants))


def _experts(extractor: Any, x: np.ndarray, shares: np.ndarray, *experts: list[str]) -> np.ndarray:
    """Each expert, which is its input and its output, gets only the rows that have chosen it."""
    rows, shares = x.reshape(-1, x.shape[-1]), shares.reshape(-1, len(experts))
    total: Any = None
    for number in np.flatnonzero(shares.any(0)).tolist() or [0]:
        *sources, result = experts[number]
        chosen = np.flatnonzero(shares[:, number]) if len(rows) > 1 else [0]
        chosen = chosen if len(chosen) else [0]
        for source in sources:
            _feed(extractor, source, rows[chosen])
        made = _extracted(extractor, result).reshape(len(chosen), -1)
        total = np.zeros((len(rows), made.shape[1]), np.float32) if total is None else total
        total[chosen] += made * shares[chosen, number, None]
    return total.reshape(*x.shape[:-1], -1)


def _extracted(extractor: Any, blob: str) -> np.ndarray:
    status, mat = extractor.extract(blob)
    if status or mat.empty():
        raise PatcherError(f"ncnn could not compute the blob {blob} (status {status})")
    return mat.numpy()


def _feed(extractor: Any, blob: str, values: np.ndarray) -> None:
    dense = np.ascontiguousarray(values, np.float32)
    extractor.input(blob, ncnn.Mat(dense).clone())


_KINDS: dict[str, Callable[..., np.ndarray]] = {"experts": _experts}
