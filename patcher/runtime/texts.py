"""A text on its way through a decoder. Each kind has its own way to choose the next token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from patcher.runtime.sampling import Settings, pick


class Text(ABC):
    def __init__(self, ids: Sequence[int]) -> None:
        self.ids, self._read = list(ids), 0

    def unread_ids(self, most: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """The next call's ids, positions and length, and whether that call reads the last id."""
        earlier = self._read if most else 0
        self._read = min(earlier + (most or len(self.ids)), len(self.ids))
        ids, positions = self.ids[earlier : self._read], np.arange(earlier, self._read)
        seen = np.zeros((1, earlier + 1), np.float32)
        return np.array([ids]), positions[None], seen, self._read == len(self.ids)

    @abstractmethod
    def extend(self, logits: np.ndarray) -> bool:
        """Adds what follows the ids so far. Returns whether the text is over."""


class Dictated(Text):
    """Its tokens are given, and it keeps the logits that came before each."""

    def __init__(self, prompt: Sequence[int], rest: Sequence[int]) -> None:
        super().__init__(prompt)
        self._rest, self.logits = rest, list[np.ndarray]()

    def extend(self, logits: np.ndarray) -> bool:
        self.ids += self._rest[len(self.logits) : len(self.logits) + 1]
        self.logits.append(logits)
        return len(self.logits) > len(self._rest)


class Sampled(Text):
    """`end` and `room` are lengths: where the settings stop it, and where the context is full.

    The first `padding` ids are not read, but transformers counts them in lengths and in repeats.
    A None in the prompt stands for the likeliest of `languages`.
    """

    def __init__(
        self,
        prompt: list[Any],
        padding: int,
        end: int,
        room: float,
        settings: Settings,
        random: np.random.Generator,
        languages: Sequence[int] = (),
    ) -> None:
        self.prompt, self.new, self.end = prompt, list[int](), end
        self._room, self._settings, self._random = room, settings, random
        self._languages = languages
        super().__init__(prompt[padding : [*prompt, None].index(None)])

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)

    @property
    def has_ended(self) -> bool:
        return bool(self.new) and self.new[-1] in self._settings.ends

    @property
    def is_over(self) -> bool:
        return self.has_ended or self.length >= self.end or self.length > self._room

    def extend(self, logits: np.ndarray) -> bool:
        if None in self.prompt:
            self.prompt[len(self.ids)] = max(self._languages, key=logits.__getitem__)
            self.ids = [*self.prompt]
            return False
        is_last, whole = self.length == self.end - 1, [*self.prompt, *self.new]
        self.new.append(pick(logits, whole, len(self.new), is_last, self._settings, self._random))
        self.ids.append(self.new[-1])
        return self.is_over
