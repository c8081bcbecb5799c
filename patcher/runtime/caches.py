"""What a decoder keeps of the tokens that it has read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .manifest import CACHE, STATE, Blob, Ports

ALIGNED_TOKENS = 64  # a sliding window's cache lets go of so many at once


@dataclass(frozen=True)
class Cache:
    """ncnn's own cache grows in place, so two texts can go on from one only if one has a `copy`."""

    ports: Ports
    length: int = 0
    values: Mapping[str, Any] = field(default_factory=dict)  # by the decoder's input
    dropped: Mapping[int, int] = field(default_factory=dict)  # the earliest tokens, by window

    def kept(self, blob: Blob) -> int:
        return self.length - self.dropped.get(blob.window or 0, 0)

    def copy(self) -> "Cache":
        return self._part(self.length, self.dropped)

    def within_windows(self) -> "Cache":
        windows = {blob.window for blob in self.ports.inputs if blob.window}
        dropped = {n: max(self.length - n, 0) // ALIGNED_TOKENS * ALIGNED_TOKENS for n in windows}
        dropped = {n: max(count, self.dropped.get(n, 0)) for n, count in dropped.items() if count}
        return self if dropped == self.dropped else self._part(self.length, dropped, False)

    def cut_to(self, length: int) -> "Cache | None":
        """None if it cannot go back: it has a recurrent state, or a window has moved on."""
        if length >= self.length:
            return self
        has_moved = any(length - window < count for window, count in self.dropped.items())
        if not length or has_moved or any(blob.role == STATE for blob in self.ports.inputs):
            return None
        return self._part(length, self.dropped)

    def _part(self, length: int, dropped: Mapping[int, int], copies: bool = True) -> "Cache":
        values = dict(self.values)
        for blob in (blob for blob in self.ports.inputs if blob.role == CACHE):
            before, after = (x.get(blob.window or 0, 0) for x in (self.dropped, dropped))
            start, end, value = after - before, length - before, values[blob.name]
            if blob.is_opaque and (copies or start):
                values[blob.name] = value.tokens(start, end)
            elif start or length < self.length:  # the slot before the first token is a spare one
                values[blob.name] = np.asarray(value)[..., start : end + 1, :]
        return replace(self, length=length, values=values, dropped=dropped)
