"""What calibration learns of a layer's input, in a size that no number of samples changes."""

from dataclasses import dataclass, field

import numpy as np

_OCTAVES, _BINS_AN_OCTAVE = 24, 16  # to either side of 1
_EDGES = 2 ** (
    np.arange(-_OCTAVES * _BINS_AN_OCTAVE, _OCTAVES * _BINS_AN_OCTAVE + 1) / _BINS_AN_OCTAVE
)
_MOST_COLOURS, _PIXEL_LEVELS = 4, 256
_CLIPPINGS = np.geomspace(1, 1 / 64, 97)
_MOST_COUNTED, _ROWS_KEPT, _ROWS_A_SAMPLE = 1 << 16, 64, 8


def _nothing() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass
class Activations:
    """The arrays are sums over the rows seen, with a value for each channel."""

    count: int = 0
    has_negatives: bool = False
    total: np.ndarray = field(default_factory=_nothing)
    squares: np.ndarray = field(default_factory=_nothing)
    shares: np.ndarray = field(default_factory=_nothing)  # of each row's power, so no row rules
    largest: np.ndarray = field(default_factory=_nothing)
    histogram: np.ndarray = field(default_factory=_nothing)  # of each channel's magnitudes
    rows: np.ndarray = field(default_factory=_nothing)  # a few recent ones
    values: list[np.ndarray] | None = None  # of each channel, while they could be pixels
    products: np.ndarray | None = None  # of each pair of the values that a weight's row meets

    def add(self, rows: np.ndarray) -> None:
        if not self.count:
            self.total, self.squares, self.shares, self.largest = np.zeros((4, rows.shape[1]))
            self.rows = rows[:0]
        rows = np.nan_to_num(rows, nan=0, posinf=0, neginf=0)
        squares, random = np.square(rows), np.random.default_rng(self.count)
        self.count += len(rows)
        self.has_negatives |= bool(rows.min() < 0)
        self.total += rows.sum(0)
        self.squares += squares.sum(0)
        self.shares += (squares / np.maximum(squares.sum(1, keepdims=True), 1e-30)).sum(0)
        self.largest = np.maximum(self.largest, np.sqrt(squares.max(0)))
        counted = rows[random.permutation(len(rows))[: max(_MOST_COUNTED // rows.shape[1], 1)]]
        self.rows = np.concatenate([counted[:_ROWS_A_SAMPLE], self.rows])[:_ROWS_KEPT]

    def add_magnitudes(self, rows: np.ndarray) -> None:
        channels, step = rows.shape[1], rows.size // _MOST_COUNTED // 2 * 2 + 1
        if not self.histogram.size:
            self.histogram = np.zeros((channels, _EDGES.size), np.float32)
            self.values = [_nothing()] * channels if channels <= _MOST_COLOURS else None
        if self.values:
            self.values = [*map(np.union1d, self.values, rows.T)]
            self.values = self.values if max(map(len, self.values)) <= _PIXEL_LEVELS else None
        bins = np.searchsorted(_EDGES[1:], np.nan_to_num(np.abs(rows[::step])))
        np.add.at(self.histogram, (np.arange(channels), bins), np.float32(step))

    def add_products(self, rows: np.ndarray) -> None:
        rows = np.nan_to_num(rows, nan=0, posinf=0, neginf=0)
        self.products = rows.T @ rows + (0 if self.products is None else self.products)

    def pixel_levels(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If the values are 8-bit pixels: for each channel, the step and the middle level."""
        if not self.values or min(map(len, self.values)) < _PIXEL_LEVELS / 2:
            return None
        steps, middles = [], []
        for values in self.values:
            span = float(values[-1] - values[0])
            count = round(span / np.diff(values).min())
            levels = (values - values[0]) * count / span
            if count >= _PIXEL_LEVELS or np.abs(levels - np.rint(levels)).max() > 0.01:
                return None
            steps.append(span / count)
            middles.append(values[0] + count // 2 * steps[-1])
        return np.array(steps), np.array(middles)

    def best_range(self, factors: np.ndarray, steps: int) -> float:
        """Where to clip, so that clipping and rounding to so many steps together lose the least.

        Each channel is first multiplied by its factor.
        """
        if not (largest := float((self.largest * factors).max())):
            return 1
        shifts = np.rint(np.log2(factors) * _BINS_AN_OCTAVE).astype(int)[:, None]
        bins = (np.arange(_EDGES.size) + shifts).clip(0, _EDGES.size - 1)
        counts = np.bincount(bins.ravel(), self.histogram.ravel(), _EDGES.size)
        sizes, limits = _EDGES * 2 ** (0.5 / _BINS_AN_OCTAVE), largest * _CLIPPINGS[:, None]
        rounding = np.minimum((limits / steps) ** 2 / 12, sizes**2)
        errors = np.where(sizes > limits, (sizes - limits) ** 2 + rounding, rounding)
        return float(limits[(errors @ counts).argmin(), 0])
