"""A sound file to the log-mel features that Whisper takes."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from patcher.errors import UsageError, needs_extra

_SEARCHED = 6  # a window ends at the quietest place of its last sixth
_PAUSE = 0.1  # seconds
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
    def __init__(self, settings: bytes) -> None:
        try:
            stored = json.loads(settings)
        except ValueError as error:
            raise UsageError(f"cannot read the feature settings: {error}") from error
        self.rate, self._length = stored["sampling_rate"], stored["n_samples"]
        self._frame, self._hop = stored["n_fft"], stored["hop_length"]
        self._filters = np.array(stored["mel_filters"])

    def windows(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """The features of each piece that the model can take. Pieces end in pauses."""
        while samples.size:
            end = self._pause_in(samples[: self._length]) if samples.size > self._length else None
            yield self._features(samples[:end])
            samples = samples[end or samples.size :]

    def _pause_in(self, window: np.ndarray) -> int:
        width = round(_PAUSE * self.rate)
        start = window.size - window.size // _SEARCHED // width * width
        quietest = int(np.square(window[start:]).reshape(-1, width).sum(1).argmin())
        return start + quietest * width + width // 2

    def _features(self, samples: np.ndarray) -> np.ndarray:
        padded = np.pad(
            np.pad(samples, (0, self._length - samples.size)), self._frame // 2, "reflect"
        )
        frames = np.lib.stride_tricks.sliding_window_view(padded, self._frame)[:: self._hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self._frame + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        return (np.maximum(levels, levels.max() - _DECADES)[None] / 4 + 1).astype(np.float32)
