"""How far apart two inner values of a net are, where masks put vast numbers among the rest."""

import numpy as np

from patcher.net.limits import scale_of

_VAST = 1e29  # a mask hides scores with any such number


def error_between(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.size != actual.size:
        return np.inf
    return float(gaps_between(expected, actual).max(initial=0)) / ordinary_scale(expected)


def ordinary_scale(values: np.ndarray) -> float:
    return scale_of(np.where(np.abs(values) < _VAST, values, 0)) or 1


def gaps_between(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    want, got = (np.clip(x, -_VAST, _VAST) for x in (expected, actual))
    gaps = np.nan_to_num(np.abs(want - got), nan=np.inf)
    return np.where(np.isnan(want) & np.isnan(got), 0, gaps)
