"""Compares sounds whose phase is set by rounding, so that no two programs give equal samples."""

import numpy as np
import torch
import torch.nn.functional as F

from patcher.verify.compare import Difference, fits

# Kokoro's spectra move by 0.05 when only its FFT is exchanged, and by 0.14 when phases are dropped.
_MOST = 0.1
_TIMES_ITS_OWN_MOVE = 10
_FRAME, _BINS_IN_A_BAND = 1024, 8


def is_sound(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.ndim > 0 and values.shape[-1] >= _FRAME


def spectral_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The distance between the levels of their bands, frame by frame, as a share of the first's."""
    want, got = _levels(expected), _levels(actual.reshape(expected.shape))
    return float(((want - got).norm() / want.norm().clamp(min=1e-30)).nan_to_num(np.inf))


def spectral_tolerance(moved: float, is_example: bool) -> float:
    """For a sound whose samples move so far with the last bits of its phase.

    If that is far, its spectra on random inputs move too, and only its length can be judged there.
    """
    allowed = float(f"{moved * _TIMES_ITS_OWN_MOVE:.1g}")
    return min(allowed, _MOST) if is_example or allowed <= _MOST else np.inf


def by_spectrum(
    by_samples: Difference, expected: np.ndarray, actual: np.ndarray, tolerance: float
) -> Difference:
    """The comparison of samples stands if it passes, or if spectra cannot tell."""
    can_tell = is_sound(expected) and fits(expected, actual) and np.isfinite(actual).all()
    if by_samples.passes or not can_tell:
        return by_samples
    error = spectral_error(expected, actual)
    detail = f"is off by {error:.2g} of its spectrum (tolerance {tolerance:g})"
    return Difference(error, tolerance, detail)


def _levels(sound: np.ndarray) -> torch.Tensor:
    rows = torch.from_numpy(sound.astype(np.float64)).reshape(-1, sound.shape[-1])
    window = torch.hann_window(_FRAME, dtype=rows.dtype)
    power = torch.stft(rows, _FRAME, _FRAME // 4, window=window, return_complex=True).abs().square()
    return F.avg_pool2d(power, (_BINS_IN_A_BAND, 1), ceil_mode=True).sqrt()
