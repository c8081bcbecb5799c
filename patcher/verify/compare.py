"""Measures how far results are from the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from patcher.errors import ExportError
from patcher.net.limits import scale_of
from patcher.report.findings import Finding
from patcher.report.summary import OutputError

Results = Sequence[np.ndarray]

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


def compare(expected: np.ndarray, actual: np.ndarray, tolerance: float, floor: float) -> Difference:
    """Floats are judged against the largest reference value. Everything else must be exact."""
    is_float = expected.dtype.kind == "f"
    tolerance = tolerance if is_float else 0
    if expected.squeeze().shape != actual.squeeze().shape:
        return Difference(np.inf, tolerance, f"has the shape {actual.shape}, not {expected.shape}")
    want, got = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if same.all():
        return Difference(0, tolerance, "")
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.where(same, 0, np.abs(want - got)), nan=np.inf, posinf=np.inf)
    worst = int(gaps.argmax())
    place = [int(i) for i in np.unravel_index(worst, expected.shape)]
    values = f"{got[worst]:.6g} for {want[worst]:.6g} at {place}"
    if not is_float:
        detail = f"differs in {(~same).sum()} of {same.size} values, such as {values}"
        return Difference(float(gaps[worst]), 0, detail)
    error = float(gaps[worst]) / max(scale_of(want), floor)
    detail = f"is off by {error:.2g} of its scale (tolerance {tolerance:g}): {values}"
    return Difference(error, tolerance, detail if np.isfinite(error) else f"has {values}")


def worst_by_output(
    names: Sequence[str],
    expected: Sequence[Results],
    actual: Sequence[Results],
    tolerance: float,
    scales_from: Sequence[Results] = (),
) -> Iterator[tuple[OutputError, int | None, str]]:
    """Each output's worst error, with the first trial on which it fails and how."""
    alike = [results for results in scales_from or expected if len(results) == len(names)]
    for index, name in enumerate(names):
        floor = typical_scale([results[index] for results in alike])
        column = [
            compare(want[index], got[index], tolerance, floor)
            if len(want) == len(got)
            else Difference(np.inf, tolerance, f"is one of {len(got)} outputs, not of {len(want)}")
            for want, got in zip(expected, actual, strict=True)
        ]
        failed = next((trial for trial, each in enumerate(column) if not each.passes), None)
        error = OutputError(name, max(each.error for each in column), column[0].tolerance)
        yield error, failed, column[failed or 0].detail


def require_close(
    names: Sequence[str],
    expected: Sequence[Results],
    actual: Sequence[Results],
    tolerance: float,
    runner: str,
) -> list[OutputError]:
    rows = list(worst_by_output(names, expected, actual, tolerance))
    if failures := [(error.name, how) for error, trial, how in rows if trial is not None]:
        raise ExportError(Finding("mismatch", f"in {runner}, {n} {how}") for n, how in failures)
    return [error for error, _, _ in rows]
