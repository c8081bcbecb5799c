"""Noise and samples. A seed gives the same ones as in `cpp/include/patcher/random.h`."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from .errors import UsageError

_STEP, _WORDS = 0x9E3779B97F4A7C15, 1 << 64


class Random:
    """SplitMix64, whose whole state is one number."""

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UsageError(f"a seed must be a whole number from 0 on, not {seed!r}")
        start = secrets.randbits(64) if seed is None else int(seed) % _WORDS
        self.state = int(_mixed(np.array([start], np.uint64))[0])

    def uniform(self, count: int) -> np.ndarray:
        return (self._next(count) >> np.uint64(40)) * 2.0**-24

    def normal(self, count: int) -> np.ndarray:
        sizes, turns = np.divmod(self._next(count), np.uint64(1 << 32))
        return np.sqrt(-2 * np.log((sizes + 0.5) * 2.0**-32)) * np.cos(turns * (math.tau / 2**32))

    def draw(self, distribution: str, shape: Sequence[int]) -> np.ndarray:
        sample = self.normal if distribution == "normal" else self.uniform
        return sample(int(math.prod(shape))).astype(np.float32).reshape(tuple(shape))

    def _next(self, count: int) -> np.ndarray:
        words = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_STEP) + np.uint64(self.state)
        self.state = (self.state + count * _STEP) % _WORDS
        return _mixed(words)


def _mixed(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
