"""Work that the runtime does faster than the graph, which is complete without it.

ncnn computes only the blobs that it has not been given. So a shortcut extracts a few blobs, and
feeds one that many layers would have made.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ncnn
import numpy as np

from .errors import PatcherError

_MOST_PAIRS = 1 << 18  # of boxes that are compared at once


@dataclass(frozen=True)
class Shortcut:
    """A `kind` is "top", "sort", "nms" or "experts"."""

    kind: str
    takes: list[str]  # blobs
    gives: str
    constants: list[Any] = field(default_factory=list)

    def take(self, net: Any, extractor: Any, places: Mapping[str, int]) -> None:
        """`places` has each blob's number."""
        blobs = _Blobs(extractor, places, net.opt.use_vulkan_compute)
        given = [blobs.extracted(blob) for blob in self.takes]
        if self.kind == "experts":
            made = _experts(blobs, given[0], given[1], self.constants)
        else:
            made = _survivors(*given) if self.kind == "nms" else _places(given[0], *self.constants)
        blobs.feed(self.gives, made)


@dataclass(frozen=True)
class _Blobs:
    """Each array has ncnn's batch as its first axis."""

    extractor: Any
    places: Mapping[str, int]
    is_on_gpu: bool

    def extracted(self, blob: str) -> np.ndarray:
        status, mat = self.extractor.extract(self.places[blob])
        if status or mat.empty():
            raise PatcherError(f"ncnn could not compute the blob {blob} (status {status})")
        return mat.numpy()[None] if mat.n == 1 else mat.numpy(batch_index=0)

    def feed(self, blob: str, values: np.ndarray) -> None:
        dense = np.ascontiguousarray(values, np.float32)
        self.extractor.input(self.places[blob], ncnn.Mat(dense, batch_index=0).clone())


def _places(rows: np.ndarray, count: int | None = None) -> np.ndarray:
    """Of the largest values in each row, falling. Of equal ones, the first comes first."""
    if not count or rows.shape[-1] < 256 + 2 * count:
        return np.argsort(-rows, kind="stable")[..., :count]
    flat = rows.reshape(-1, rows.shape[-1])
    found = []
    for row, least in zip(flat, np.partition(flat, -count)[:, -count], strict=True):
        places = np.flatnonzero(~(row < least))
        found.append(places[np.argsort(-row[places], kind="stable")[:count]])
    return np.reshape(found, (*rows.shape[:-1], count))


def _survivors(boxes: np.ndarray) -> np.ndarray:
    """A box has two corners, its part of the overlap that is allowed, and whether it takes part.

    The result has a row that is 1 for those that are kept, and a row of zeros.
    """
    result = np.zeros((*boxes.shape[:-2], 2, boxes.shape[-2]), np.float32)
    for place in np.ndindex(boxes.shape[:-2]):
        taking_part = np.flatnonzero(boxes[place][:, 5] > 0)
        result[place][0, taking_part] = _kept(boxes[place][taking_part, :5].T.copy())
    return result


def _kept(columns: np.ndarray) -> np.ndarray:
    """Only boxes that meet along the first axis are compared. If very many do, the better half
    goes first, and most of the others fall to the few of it that are kept."""
    size, order = columns.shape[1], np.argsort(columns[0])
    counts = (np.searchsorted(columns[0, order], columns[2, order]) - np.arange(1, size + 1)).clip(
        0
    )
    if counts.sum() > max(_MOST_PAIRS // 16, 8 * size) and size > 64:
        better, others = _kept(columns[:, : size // 2]), columns[:, size // 2 :]
        winners, is_left = columns[:, : size // 2][:, better], np.ones(others.shape[1], bool)
        for start in range(0, winners.shape[1], step := _MOST_PAIRS // size + 1):
            is_left &= ~_overlap(winners[:, start : start + step, None], others[:, None]).any(0)
        is_left[is_left] = _kept(others[:, is_left])
        return np.concatenate([better, is_left])
    firsts = np.repeat(np.arange(size), counts)
    seconds = firsts + 1 + np.arange(len(firsts)) - np.repeat(counts.cumsum() - counts, counts)
    pairs = order[np.stack([firsts, seconds])]
    pairs = pairs[:, _overlap(columns.take(pairs[0], 1), columns.take(pairs[1], 1))]
    winners, losers = pairs.min(0, initial=size), pairs.max(0, initial=0)
    before, kept = np.zeros(size, bool), np.ones(size, bool)
    while not np.array_equal(before, kept):  # each round settles at least one more box
        before, kept = kept, np.bincount(losers[kept[winners]], minlength=size) == 0
    return kept


def _overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide, high = ((np.minimum(a[n + 2], b[n + 2]) - np.maximum(a[n], b[n])).clip(0) for n in (0, 1))
    return wide * high - a[4] - b[4] > 0


def _experts(blobs: _Blobs, x: np.ndarray, shares: np.ndarray, experts: list[Any]) -> np.ndarray:
    """Each expert, which is its inputs and its output, gets only the rows that have chosen it.

    On Vulkan it gets them all, since ncnn ignores what is fed to a blob that is on the GPU already.
    """
    rows, shares = x.reshape(-1, x.shape[-1]), shares.reshape(-1, len(experts))
    total = np.zeros((len(rows), 1), np.float32)
    for number in np.flatnonzero(shares.any(0)).tolist() or [0]:
        *sources, result = experts[number]
        places = np.flatnonzero(shares[:, number])
        is_partial = 0 < len(places) < len(rows) and not blobs.is_on_gpu
        chosen: Any = places if is_partial else slice(None)
        for source in sources:
            blobs.feed(source, rows[None, chosen])
        made = blobs.extracted(result)
        if total.shape[1] != made.shape[-1]:
            total = np.zeros((len(rows), made.shape[-1]), np.float32)
        total[chosen] += made.reshape(-1, made.shape[-1]) * shares[chosen, number, None]
    return total.reshape(*x.shape[:-1], -1)
