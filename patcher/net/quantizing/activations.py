"""What calibration learns of a layer's input, in a size that no number of samples changes."""

from dataclasses import dataclass, field

import numpy as np

_OCTAVES, _BINS_AN_OCTAVE = 24, 16  # to either side of 1
_EDGES = 2 ** (
    np.arange(-_OCTAVES * _BINS_AN_OCTAVE, _OCTAVES * _BINS_AN_OCTAVE + 1) / _BINS_AN_OCTAVE
)
_MOST_COUNTED, _ROWS_KEPT, _ROWS_A_SAMPLE = 1 << 16, 64, 8


def _nothing() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass
class Activations:
    """The arrays are sums over the rows seen, with a value for each channel."""

    count: int = 0
    total: np.ndarray = field(default_factory=_nothing)
    squares: np.ndarray = field(default_factory=_nothing)
    shares: np.ndarray = field(default_factory=_nothing)  # of each row's power, so no row rules
    largest: np.ndarray = field(default_factory=_nothing)
    histogram: np.ndarray = field(default_factory=_nothing)  # of magnitudes
    rows: np.ndarray = field(default_factory=_nothing)  # a few recent ones
    products: np.ndarray | None = None  # of each pair of channels

    def add(self, rows: np.ndarray, with_products: bool) -> None:
        if not self.count:
            self.total, self.squares, self.shares, self.largest = np.zeros((4, rows.shape[1]))
            self.histogram, self.rows = np.zeros(_EDGES.size - 1), rows[:0]
        rows = np.nan_to_num(rows, nan=0, posinf=0, neginf=0)
        squares, random = np.square(rows), np.random.default_rng(self.count)
        self.count += len(rows)
        self.total += rows.sum(0)
        self.squares += squares.sum(0)
        self.shares += (squares / np.maximum(squares.sum(1, keepdims=True), 1e-30)).sum(0)
        self.largest = np.maximum(self.largest, np.sqrt(squares.max(0)))
        counted = rows[random.permutation(len(rows))[: max(_MOST_COUNTED // rows.shape[1], 1)]]
        self.histogram += np.histogram(np.abs(counted), _EDGES)[0] * (len(rows) / len(counted))
        self.rows = np.concatenate([counted[:_ROWS_A_SAMPLE], self.rows])[:_ROWS_KEPT]
        if with_products:
            self.products = rows.T @ rows + (0 if self.products is None else self.products)

    def best_range(self) -> float:
        """Where to clip, so that clipping and rounding to 127 steps together lose the least."""
        if not (largest := float(self.largest.max())):
            return 1
        sizes, limits = (
            np.sqrt(_EDGES[1:] * _EDGES[:-1]),
            largest * np.geomspace(1, 1 / 64, 97)[:, None],
        )
        rounding = np.minimum((limits / 127) ** 2 / 12, sizes**2)
        errors = np.where(sizes > limits, (sizes - limits) ** 2 + rounding, rounding)
        return float(limits[(errors @ self.histogram).argmin(), 0])
