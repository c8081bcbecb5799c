"""Measures how far results are from the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from patcher.net.limits import scale_of
from patcher.report.summary import OutputError

Results = Sequence[np.ndarray]
Shares = Sequence[np.ndarray | None]  # by output; None where every element has the whole scale

_ZERO_SCALE = 1e-3  # stands in for the scale of an output that is zero in every trial


@dataclass(frozen=True)
class Difference:
    error: float  # a share of the scale for floats, else the largest absolute difference
    tolerance: float
    detail: str

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def typical_scale(references: Sequence[np.ndarray]) -> float:
    """The floor under each trial's own scale: a lone logit may land near zero by chance."""
    scales = [scale_of(values) for values in references]
    return float(np.median(scales)) or max(scales) or _ZERO_SCALE


def compare(
    expected: np.ndarray,
    actual: np.ndarray,
    tolerance: float,
    floor: float,
    shares: np.ndarray | None = None,
) -> Difference:
    """Floats are judged against the largest reference value. Everything else must be exact.

    `shares` has, for each element, the part of that scale which is its own.
    """
    is_float = expected.dtype.kind == "f"
    tolerance = tolerance if is_float else 0
    if not fits(expected, actual):
        return Difference(np.inf, tolerance, f"has the shape {actual.shape}, not {expected.shape}")
    want, got = expected.ravel(), actual.ravel()
    gaps = gaps_of(want, got)
    if not gaps.any():
        return Difference(0, tolerance, "")
    if is_float and shares is not None:
        gaps /= shares.ravel()
    worst = int(gaps.argmax())
    place = [int(i) for i in np.unravel_index(worst, expected.shape)]
    values = f"{got[worst]:.6g} for {want[worst]:.6g} at {place}"
    if not is_float:
        detail = f"differs in {np.count_nonzero(gaps)} of {gaps.size} values, such as {values}"
        return Difference(float(gaps[worst]), 0, detail)
    error = float(gaps[worst]) / max(scale_of(want), floor)
    whose = "its" if shares is None or shares.flat[worst] == 1 else "that part's"
    detail = f"is off by {error:.2g} of {whose} scale (tolerance {tolerance:g}): {values}"
    return Difference(error, tolerance, detail if np.isfinite(error) else f"has {values}")


def fits(expected: np.ndarray, actual: np.ndarray) -> bool:
    return expected.squeeze().shape == actual.squeeze().shape or expected.size == actual.size == 0


def gaps_of(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Zero where both hold the same infinity or NaN, and infinite where only one does."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(expected.astype(np.float64) - actual.astype(np.float64))
    if not np.isnan(gaps).any():
        return gaps
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def typical_scales(count: int, references: Sequence[Results]) -> list[float]:
    """For each of `count` outputs."""
    alike = [results for results in references if len(results) == count]
    return [typical_scale([results[index] for results in alike]) for index in range(count)]


def compare_all(
    expected: Results,
    actual: Results,
    tolerance: float,
    floors: Sequence[float],
    shares: Shares = (),
) -> list[Difference]:
    if len(expected) != len(actual):
        detail = f"is one of {len(actual)} outputs, not of {len(expected)}"
        return [Difference(np.inf, tolerance, detail)] * len(floors)
    rows = zip(expected, actual, floors, shares or [None] * len(floors), strict=False)
    return [compare(want, got, tolerance, floor, share) for want, got, floor, share in rows]


def worst_by_output(
    names: Sequence[str], by_trial: Sequence[Sequence[Difference]]
) -> Iterator[tuple[OutputError, int | None, str]]:
    """Each output's worst error, with the first trial on which it fails and how."""
    for name, column in zip(names, zip(*by_trial, strict=True), strict=True):
        failed = next((trial for trial, each in enumerate(column) if not each.passes), None)
        worst = max(column, key=lambda each: each.error / (each.tolerance or 1))
        yield OutputError(name, worst.error, worst.tolerance), failed, column[failed or 0].detail
