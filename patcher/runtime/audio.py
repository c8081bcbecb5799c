"""A sound file as samples, and as Whisper's features where the files have no graph for those."""

import json
from pathlib import Path

import numpy as np

from .errors import UsageError, needs_extra

_FRAMES_AT_ONCE = 3000
_DECADES = 8  # of power below the loudest, at which the features are cut off


def read_sound(path: Path, rate: int) -> np.ndarray:
    """As one channel at this sample rate."""
    with needs_extra("generate"):
        import soundfile
        import soxr
    try:
        with path.open("rb") as file:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise UsageError(f"{path} is not a WAV, FLAC, Ogg or MP3 file") from error
    if not samples.size:
        raise UsageError(f"{path} holds no sound")
    return soxr.resample(samples.mean(1), own_rate, rate)


class LogMel:
    """A manifest of format 2 names a file of settings."""

    def __init__(self, settings: bytes) -> None:
        try:
            stored = json.loads(settings)
        except ValueError as error:
            raise UsageError(f"cannot read the feature settings: {error}") from error
        self.rate, self._length = stored["sampling_rate"], stored["n_samples"]
        self._frame, self._hop = stored["n_fft"], stored["hop_length"]
        self._filters = np.array(stored["mel_filters"])

    def of(self, samples: np.ndarray) -> np.ndarray:
        """A sound that is shorter than the model's window is padded to it."""
        whole = np.pad(samples, (0, max(self._length - samples.size, 0)))
        padded = np.pad(whole, self._frame // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self._frame)[:: self._hop][:-1]
        pieces = np.split(frames, range(_FRAMES_AT_ONCE, len(frames), _FRAMES_AT_ONCE))
        levels = np.concatenate([*map(self._levels, pieces)], 1)
        return np.maximum(levels, levels.max() - _DECADES)[None] / 4 + 1

    def _levels(self, frames: np.ndarray) -> np.ndarray:
        power = np.abs(np.fft.rfft(frames * np.hanning(self._frame + 1)[:-1])) ** 2
        return np.log10(np.maximum(self._filters @ power.T, 1e-10)).astype(np.float32)
