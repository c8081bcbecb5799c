"""A text on its way through a decoder. Each kind has its own way to choose the next token."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .caches import Cache
from .manifest import ATTACHED, FED_BY_TEXT, LENGTH, MARKS, POSITIONS, Blob
from .noise import Random
from .prompts import Prompt
from .sampling import Settings, log_chances, pick, scores_of

_WAYS_BACK = 3  # the caches that are kept from the prompt's last pieces
_PACKED_ROWS = 16  # ncnn's products are up to four times as fast on a multiple of so many


class Text(ABC):
    """It goes on from `cache`, which has read the start of the prompt, or none of it."""

    def __init__(self, prompt: Prompt, cache: Cache) -> None:
        self.prompt, self.ids, self.cache = prompt, [*prompt.ids], cache
        self.carried: dict[str, Any] = {}  # where the interpreter finds the cache, and leaves it
        self.earlier = deque([cache], _WAYS_BACK + 1)
        self._fed = [x for x in cache.ports.inputs if x.role in (None, *FED_BY_TEXT)]
        self._reading_to: int | None = None

    def unread(self, most: int | None) -> tuple[Any, ...]:
        """The next call's inputs, and whether that call reads the last id."""
        self._settle()
        self.cache = cache = self.cache.within_windows() if most else Cache(self.cache.ports)
        end = min(cache.length + (most or len(self.ids)), len(self.ids))
        if most and (count := end - cache.length) > _PACKED_ROWS:
            end -= count % _PACKED_ROWS
        if any(blob.role == MARKS for blob in self._fed):  # a picture's tokens see one another
            end = self.prompt.end_of_run(end)
        self.carried.clear()
        self.carried.update(cache.values)
        self._reading_to = end
        return *(self._input(x, cache.length, end) for x in self._fed), end == len(self.ids)

    def extend(self, logits: np.ndarray) -> bool:
        """Adds what follows the ids so far. Returns whether the text is over."""
        self._settle()
        return self._go_on(logits)

    @abstractmethod
    def _go_on(self, logits: np.ndarray) -> bool: ...

    def _settle(self) -> None:
        """A call that was interrupted is never settled, so `cache` is always whole."""
        if (length := self._reading_to) is not None:
            self._reading_to = None
            self.cache = replace(self.cache, length=length, values=dict(self.carried))
            if length <= len(self.prompt.ids):
                self.earlier.append(self.cache)

    def _input(self, blob: Blob, start: int, end: int) -> np.ndarray:
        rows, places = self.prompt.rows, range(start, end)
        if blob.role is None:  # an attachment's token may lie past the embeddings
            last = blob.range[1] if blob.range else np.inf
            pairs = zip(places, self.ids[start:end], strict=True)
            return np.array([[0 if place in rows and x > last else x for place, x in pairs]])
        if blob.role == POSITIONS:
            return self.prompt.positions(start, end)
        if blob.role == LENGTH:
            return np.zeros((1, self.cache.kept(blob) + 1), np.float32)
        if blob.role == ATTACHED:
            none = np.zeros(int(blob.shape[-1]), np.float32)
            return np.array([[rows.get(place, none) for place in places]])
        is_told = blob.role != MARKS or self.prompt.is_marked
        return np.array([[is_told and place in rows for place in places]], np.float32)


class Dictated(Text):
    """Its tokens are given, and it keeps the logits that came before each."""

    def __init__(self, prompt: Prompt, cache: Cache, rest: Sequence[int]) -> None:
        super().__init__(prompt, cache)
        self._rest, self.logits = rest, list[np.ndarray]()

    def _go_on(self, logits: np.ndarray) -> bool:
        self.ids += self._rest[len(self.logits) : len(self.logits) + 1]
        self.logits.append(logits)
        return len(self.logits) > len(self._rest)


@dataclass(frozen=True)
class Request:
    """`end` and `room` are lengths: where the settings stop a text, and where the context is full.

    `start` is the prompt as transformers counts it in lengths and in repeats, with its padding.
    A None in it stands for the likeliest of `languages`.
    """

    start: list[Any]
    end: int
    room: float
    settings: Settings
    random: Random
    source: Sequence[int] = ()  # the ids that the model reads first, which may be its encoder's
    languages: Sequence[int] = ()
    adjust: Callable[[np.ndarray, Sequence[int]], None] | None = None  # scores, after new tokens


class Chosen(Text):
    """`new` has the tokens that are certain so far."""

    def __init__(self, prompt: Prompt, cache: Cache, request: Request) -> None:
        super().__init__(prompt, cache)
        self.request, self.new = request, list[int]()

    @property
    def has_ended(self) -> bool:
        return bool(self.new) and self.new[-1] in self.request.settings.ends

    @property
    def is_full(self) -> bool:
        """Whether the context ended it, before its settings did."""
        length = len(self.request.start) + len(self.new)
        return not self.has_ended and self.request.room < length < self.request.end

    def ways_back(self) -> tuple[list[int], list[Cache]]:
        """Its keys, and caches that have each read some of them."""
        return self.prompt.keys, [*self.earlier]

    def is_over_at(self, new: Sequence[int]) -> bool:
        request, length = self.request, len(self.request.start) + len(new)
        has_ended = bool(new) and new[-1] in request.settings.ends
        return has_ended or length >= request.end or length > request.room

    def scores(self, logits: np.ndarray, new: Sequence[int]) -> np.ndarray:
        request = self.request
        whole = [*request.start, *new]
        is_last = len(whole) == request.end - 1
        scores = scores_of(logits, whole, len(new), is_last, request.settings, request.source)
        if request.adjust:
            request.adjust(scores, new)
        return log_chances(scores) if request.settings.renormalize_logits else scores

    def _go_on(self, logits: np.ndarray) -> bool:
        if None not in (start := self.request.start):
            return self._choose(logits)
        start[len(self.ids)] = max(self.request.languages, key=logits.__getitem__)
        self.prompt, self.ids = Prompt(start), [*start]
        return False

    @abstractmethod
    def _choose(self, logits: np.ndarray) -> bool: ...


class Sampled(Chosen):
    """It takes the likeliest token, or draws one."""

    def ways_back(self) -> tuple[list[int], list[Cache]]:
        return [*self.prompt.keys, *self.new], [*self.earlier, self.cache]

    def _choose(self, logits: np.ndarray) -> bool:
        token = pick(self.scores(logits, self.new), self.request.settings, self.request.random)
        self.new.append(token)
        self.ids.append(token)
        return self.is_over_at(self.new)
