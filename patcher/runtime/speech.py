"""Whisper's prompt, its timestamps, and its way through a sound of any length."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import UsageError, nearest_hint
from .sampling import log_chances

_SECONDS_A_STAMP, _FRAMES_A_STAMP = 0.02, 2


@dataclass(frozen=True)
class Segment:
    start: float  # in seconds
    end: float
    tokens: list[int]
    text: str = ""


class Speech:
    """One reading of a sound. `described` is the manifest's, and `frames` are those of a window."""

    def __init__(
        self, described: Mapping[str, Any], options: Mapping[str, Any], features: Any, frames: int
    ) -> None:
        self._described, self._options = described, options
        self._features, self._frames = features, frames
        self._first_stamp = described["no_timestamps_token_id"] + 1
        asked, is_long = options.get("return_timestamps"), features.shape[-1] > frames
        asked = described.get("return_timestamps") if asked is None else asked
        if asked not in (None, True, False):
            raise UsageError(f"return_timestamps must be True or False, not {asked!r}")
        if is_long and asked is False:
            raise UsageError(f"more than {frames} frames are read by their timestamps; allow those")
        self.has_stamps = is_long or bool(asked)
        self.languages = [*(described.get("lang_to_id") or {}).values()]
        self.segments: list[Segment] = []

    def prompt(self) -> list[int | None]:
        """What follows the first token. None stands for a language that is still to be found."""
        speech, options = self._described, self._options
        language, task = (options.get(key) or speech.get(key) for key in ("language", "task"))
        languages, tasks = speech.get("lang_to_id"), speech.get("task_to_id", {})
        if not languages and (options.get("language") or options.get("task")):
            raise UsageError("this model knows only English, and takes no language or task")
        if task and task not in tasks:
            raise UsageError(f"task must be {' or '.join(tasks)}, not {task!r}")
        is_asked = languages and (language or task)
        prompt = [None, tasks[task or "transcribe"]] if is_asked else [*speech["forced"]]
        if languages and language:
            name = language.lower().strip("<|>")
            if (token := languages.get(f"<|{speech['codes'].get(name, name)}|>")) is None:
                hint = nearest_hint(name, speech["codes"])
                raise UsageError(f"the model has no language {language!r}{hint}")
            prompt[0] = token
        plain = self._first_stamp - 1
        unknown = [None] if languages and prompt[:1] in ([], [None]) else []
        known = (token for token in prompt if token not in (None, plain))
        return [*unknown, *known, *([] if self.has_stamps else [plain])]

    def tokens(self, read: Callable[[np.ndarray], Iterator[int]]) -> Iterator[int]:
        """`read` gives the tokens of one window. What follows its last whole segment is read again,
        at the start of the next."""
        seek, total = 0, self._features.shape[-1]
        while seek < total:
            window, new = self._features[..., seek : seek + self._frames], list[int]()
            padding = [(0, 0)] * (window.ndim - 1) + [(0, self._frames - window.shape[-1])]
            given = 0
            for token in read(np.pad(window, padding)):
                new.append(token)
                if self._are_stamps(new[-2:]) or max(new) < self._first_stamp:
                    yield from new[given:]
                    given = len(new)
            segments, heard = self._segments(new, seek, window.shape[-1])
            yield from [token for each in segments for token in each.tokens][given:]
            self.segments += segments
            seek += heard or window.shape[-1]

    def keep_stamps_in_order(self, end: int, scores: np.ndarray, new: Sequence[int]) -> None:
        """They open and close each segment, and never fall. `end` is the token that ends a text."""
        first, stamps = self._first_stamp, [token for token in new if token >= self._first_stamp]
        is_after_one = self._are_stamps(new[-1:], 1)
        is_closed = is_after_one and len(new) > 1 and not self._are_stamps(new[-2:])
        scores[first - 1 : stamps[-1] + (not is_closed) if stamps else first] = -np.inf
        if is_after_one:
            scores[slice(end) if is_closed else slice(first, None)] = -np.inf
        if not new:
            scores[:first] = -np.inf
            if (latest := self._described.get("max_initial_timestamp_index")) is not None:
                scores[first + latest + 1 :] = -np.inf
        chances = np.exp(log_chances(scores))
        if chances[first:].sum() > chances[:first].max():
            scores[:first] = -np.inf

    def _are_stamps(self, tokens: Sequence[int], count: int = 2) -> bool:
        return len(tokens) == count and min(tokens) >= self._first_stamp

    def _segments(self, new: list[int], seek: int, frames: int) -> tuple[list[Segment], int]:
        """With the number of frames that they cover."""

        def seconds(stamp: int) -> float:
            return (seek / _FRAMES_A_STAMP + stamp - self._first_stamp) * _SECONDS_A_STAMP

        first = self._first_stamp
        ends = [n + 1 for n in range(len(new)) if self._are_stamps(new[n : n + 2])]
        if not ends:
            last = max(new, default=0)
            last = last if last > first else first + frames // _FRAMES_A_STAMP
            return [Segment(seconds(first), seconds(last), new)], frames
        is_whole = new[-2] < first <= new[-1]
        ends += [len(new)] if is_whole else []
        pieces = [new[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        segments = [Segment(seconds(x[0]), seconds(x[-1]), x) for x in pieces]
        if is_whole:
            return segments, frames
        heard = (segments[-1].tokens[-1] - first) * _FRAMES_A_STAMP
        segments[-1].tokens.append(new[ends[-1]])
        return segments, heard
