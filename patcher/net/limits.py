"""What fp16 cannot hold. Each problem is the end of a sentence, or empty."""

import numpy as np

from patcher.net.layers import Layer
from patcher.net.settings import OUTPUTS

LARGEST = 65504.0
_LARGEST_WHOLE = 2048
_LOST_SHARE = 0.01
_SMALLEST_SCALE = 3e-6  # fp16's steps of 6e-8 are 1% of this


def scale_of(values: np.ndarray) -> float:
    """The largest finite magnitude."""
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    ends = float(values.max(initial=0)), -float(values.min(initial=0))
    if np.isfinite(ends).all():
        return max(ends)
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def range_problem(scale: float) -> str:
    if scale > LARGEST:
        return f"reaches {scale:.3g}, and fp16 ends at {LARGEST:.0f}"
    if 0 < scale < _SMALLEST_SCALE:
        return f"stays below {scale:.2g}, where fp16 has few digits"
    return ""


def value_problem(values: np.ndarray) -> str:
    scale = scale_of(values)
    is_whole = _LARGEST_WHOLE < scale <= LARGEST and np.array_equal(values, np.trunc(values))
    if is_whole and not np.array_equal(values.astype(np.float16), values):
        return f"holds whole numbers up to {scale:.0f}, which fp16 rounds past {_LARGEST_WHOLE}"
    return range_problem(scale)


def weight_problem(layer: Layer) -> str:
    """Each row of a table counts by itself, because trials draw only a few of them."""
    for weight in (weight for weight in layer.weights if weight.slot.is_tagged):
        values = weight.values
        if problem := value_problem(values):
            return problem
        if layer.kind == "Embed":
            rows = values.reshape(-1, layer.setting(OUTPUTS))
            scales = np.maximum(rows.max(1), -rows.min(1))
            if problem := range_problem(float(scales.min(initial=LARGEST, where=scales > 0))):
                return f"has a row that {problem}"
    return ""


def loses_an_offset(matrix: np.ndarray) -> bool:
    """Whether rounding would spoil the answer to a large constant input, as for an edge filter."""
    sums = matrix.sum(1, dtype=np.float64)
    lost = matrix.astype(np.float16).sum(1, dtype=np.float64) - sums
    return bool(np.abs(lost).max() > _LOST_SHARE * np.abs(sums).max())
