"""Picks each next token, by transformers' settings and in its order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .errors import UsageError
from .noise import Random

Ids = int | Sequence[int] | None


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1
    top_k: int | None = 50
    top_p: float = 1
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    eos_token_id: Ids = None
    pad_token_id: int | None = None
    forced_bos_token_id: Ids = None
    forced_eos_token_id: Ids = None
    suppress_tokens: Ids = None
    begin_suppress_tokens: Ids = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    encoder_no_repeat_ngram_size: int = 0
    renormalize_logits: bool = False
    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | str = False

    def __post_init__(self) -> None:
        if self.early_stopping not in (True, False, "never"):
            given = self.early_stopping
            raise UsageError(f'early_stopping must be True, False or "never", not {given!r}')
        for name in ("max_new_tokens", "max_length", "num_beams"):
            if (count := getattr(self, name)) is not None and not _is_count(count):
                raise UsageError(f"{name} must be a whole number from 1 on, not {count!r}")
        if self.do_sample and not self.temperature > 0:
            raise UsageError("temperature must be above 0; for the likeliest tokens, do not sample")
        if self.top_k and not _is_count(self.top_k):
            raise UsageError(f"top_k must be a whole number, or 0 for all, not {self.top_k!r}")
        if not (0 <= self.top_p <= 1 and self.repetition_penalty > 0):
            raise UsageError("top_p must be from 0 to 1, and repetition_penalty above 0")

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Settings":
        """A setting of None does nothing, whatever the model's own is."""
        values = {x.name: given[x.name] for x in fields(Settings) if x.name in given}
        return Settings(**{k: v for k, v in values.items() if v is not None or k == "top_k"})

    @property
    def ends(self) -> list[int]:
        return _listed(self.eos_token_id)


def pick(scores: np.ndarray, settings: Settings, random: Random) -> int:
    if not settings.do_sample:
        return int(scores.argmax())
    tokens, chances = candidates(scores, settings)
    return int(tokens[np.searchsorted(chances.cumsum()[:-1], random.uniform(1)[0], "right")])


def scores_of(
    logits: np.ndarray,
    text: list[int],
    new: int,
    is_last: bool,
    settings: Settings,
    source: Sequence[int] = (),
) -> np.ndarray:
    """`text` has the prompt, and the `new` tokens so far."""
    scores = logits.astype(np.float32)
    forced = _listed(settings.forced_eos_token_id) if is_last else []
    if forced := forced or (_listed(settings.forced_bos_token_id) if len(text) == 1 else []):
        return np.where(np.isin(np.arange(scores.size), forced), 0, -np.inf)
    if (penalty := settings.repetition_penalty) != 1:
        seen = [token for token in set(text) if token < scores.size]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    banned = _banned(text, new, settings)
    banned += _repeating(text, [*source], settings.encoder_no_repeat_ngram_size)
    scores[[token for token in banned if token < scores.size]] = -np.inf
    return scores


def log_chances(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def _banned(text: list[int], new: int, settings: Settings) -> list[int]:
    banned = _listed(settings.suppress_tokens)
    if new == int(len(text) - new == 1 and settings.forced_bos_token_id is not None):
        banned += _listed(settings.begin_suppress_tokens)
    fewest = settings.min_new_tokens
    if len(text) < settings.min_length if fewest is None else new < fewest:
        banned += settings.ends
    for *before, last in settings.bad_words_ids:
        is_begun = len(before) < len(text) and text[len(text) - len(before) :] == before
        banned += [last] if is_begun and (before or last not in settings.ends) else []
    return banned + _repeating(text, text, settings.no_repeat_ngram_size)


def _repeating(text: list[int], earlier: list[int], size: int) -> list[int]:
    """The tokens with which the text would end in so many that `earlier` has in a row."""
    tail, starts = text[max(len(text) - size + 1, 0) :], range(len(earlier) - size + 1)
    return (
        [earlier[i + size - 1] for i in starts if earlier[i : i + size - 1] == tail] if size else []
    )


def candidates(
    scores: np.ndarray, settings: Settings, fewest: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that a sample is drawn from, and their chances."""
    count = min(max(settings.top_k or scores.size, fewest), scores.size)
    best = np.argpartition(-scores, count - 1)[:count]
    best = best[np.argsort(-scores[best], kind="stable")]
    chances = np.exp((scores[best] - scores[best[0]]).astype(np.float64) / settings.temperature)
    enough = 1 + int(np.searchsorted(chances.cumsum() / chances.sum(), settings.top_p))
    chances = chances[: max(enough, fewest)]
    return best[: chances.size], chances / chances.sum()


def _listed(ids: Ids) -> list[int]:
    return [] if ids is None else np.atleast_1d(ids).tolist()


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= 1
