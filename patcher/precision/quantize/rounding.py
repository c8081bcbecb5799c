"""Rounds a matrix, which has a row for each output. As in ncnn, a weight is level / scale."""

from collections.abc import Callable

import numpy as np

from patcher.precision.quantize.activations import Activations

_CLIPPINGS = 1, 0.97, 0.94, 0.9, 0.85, 0.8
_STRENGTHS = 0.35, 0.5, 0.7  # of smoothing: how much of the inputs' unevenness the weights take
_WORTH_SMOOTHING = 0.8  # of the error without it
_ROWS_TRIED, _COLUMNS_AT_ONCE = 256, 32


def scales_for(largest: np.ndarray) -> np.ndarray:
    return (127 / np.where(largest > 1e-30, largest, 127)).astype(np.float32)


def levels(values: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
    return np.rint(values * scales).clip(-127, 127).astype(np.int8)


def least_error_scales(matrix: np.ndarray, importance: np.ndarray | float = 1) -> np.ndarray:
    """A column with one for each row. `importance` is the power of each weight's input."""
    tried = np.stack([scales_for(np.abs(matrix).max(1, keepdims=True) * x) for x in _CLIPPINGS])
    errors = [(np.square(levels(matrix, s) / s - matrix) * importance).sum(1) for s in tried]
    return tried[np.argmin(errors, 0), np.arange(len(matrix))]


def in_blocks(matrix: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The levels, and a scale for each block of each row."""
    scales = scales_for(np.maximum.reduceat(np.abs(matrix), range(0, matrix.shape[1], block), 1))
    return levels(matrix, spread(scales, block, matrix)), scales


def spread(scales: np.ndarray, block: int, matrix: np.ndarray) -> np.ndarray:
    return scales.repeat(block, 1)[:, : matrix.shape[1]]


def smoothing(matrix: np.ndarray, seen: Activations, block: int) -> np.ndarray | None:
    """Factors for the inputs that move their outliers into the weights, if that helps.

    ncnn rounds each row of the input by its own range, in the same blocks as the weights.
    """
    tried, rows = matrix[:: max(len(matrix) // _ROWS_TRIED, 1)], seen.rows
    inputs, weights = np.sqrt(seen.shares), np.sqrt(np.square(tried).mean(0))
    inputs, weights = (np.maximum(x, max(np.median(x) / 16, 1e-20)) for x in (inputs, weights))
    exact = rows @ tried.T

    def rounded(x: np.ndarray) -> np.ndarray:
        whole, scales = in_blocks(x, block)
        return whole / spread(scales, block, x)

    def error(factors: np.ndarray) -> float:
        gaps = rounded(rows * factors) @ rounded(tried / factors).T - exact
        return float((np.square(gaps).sum(1) / (np.square(exact).sum(1) + 1e-30)).sum())

    candidates = (weights ** (1 - strength) / inputs**strength for strength in _STRENGTHS)
    best = min(((x / np.median(x)).astype(np.float32) for x in candidates), key=error)
    return best if error(best) < _WORTH_SMOOTHING * error(np.ones_like(best)) else None


def in_four_bits(
    matrix: np.ndarray, block: int, products: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    def scales_of(part: np.ndarray) -> np.ndarray:
        # There is one more level below zero than above, and a scale's sign gives it to the extreme.
        extreme = part[np.abs(part).argmax(0), np.arange(part.shape[1])]
        return (-8 / np.where(np.abs(extreme) > 1e-30, extreme, 1)).astype(np.float32)

    return _in_turn(matrix, block, _shares(products, matrix, 0.01), scales_of, (-8, 7))


def fitted_levels(
    matrix: np.ndarray, scales: np.ndarray, products: np.ndarray | None
) -> np.ndarray:
    """`scales` is a column with one for each row."""
    if products is None:
        return levels(matrix, scales)
    shares = _shares(products, matrix, 0.1)  # little is at stake, so trust the samples less
    return _in_turn(matrix, _COLUMNS_AT_ONCE, shares, lambda _: scales[:, 0], (-127, 127))[0]


def _shares(products: np.ndarray | None, matrix: np.ndarray, damping: float) -> np.ndarray:
    """How much of each column's error each later one takes over."""
    same = np.eye(matrix.shape[1], dtype=np.float32)
    if products is None or (power := np.diag(products).mean()) <= 0:
        return same
    upper = np.linalg.cholesky(
        np.linalg.inv(products.astype(np.float64) / power + damping * same)
    ).T
    return (upper / np.diag(upper)[:, None]).astype(np.float32)


def _in_turn(
    matrix: np.ndarray,
    block: int,
    shares: np.ndarray,
    scales_of: Callable[[np.ndarray], np.ndarray],
    limits: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """By GPTQ: the columns to the right make up for the error of each one that is rounded."""
    rest, width = matrix.T.astype(np.float32), matrix.shape[1]
    whole, scales = np.zeros(rest.shape, np.int8), []
    for start in range(0, width, block):
        end, errors = min(start + block, width), []
        scales.append(scales_of(rest[start:end]))
        for k in range(start, end):
            whole[k] = np.rint(rest[k] * scales[-1]).clip(*limits)
            errors.append(rest[k] - whole[k] / scales[-1])
            rest[k + 1 : end] -= shares[k, k + 1 : end, None] * errors[-1]
        rest[end:] -= shares[start:end, end:].T @ np.stack(errors)
    return whole.T, np.stack(scales, 1)


def two_to_a_byte(whole: np.ndarray) -> np.ndarray:
    nibbles = np.pad(whole, ((0, 0), (0, whole.shape[1] % 2))) & 15
    return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)
