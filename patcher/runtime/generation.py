"""Generates with the files of a language or speech model."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from patcher.errors import UsageError, nearest_hint
from patcher.runtime.audio import LogMel, read_sound
from patcher.runtime.interpreter import Interpreter
from patcher.runtime.model import Loaded
from patcher.runtime.sampling import Settings
from patcher.runtime.schedule import GENERATE
from patcher.runtime.texts import Dictated, Sampled, Text
from patcher.runtime.tokenizer import Messages, Tokenizer

_USUAL_NEW_TOKENS = 20  # as in transformers


class Generator:
    """Each call is a text of its own."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.manifest = loaded, loaded.manifest
        self._described = self.manifest.generation or {}
        self._has_encoder = "start" in self._described
        self.was_cut = False  # whether the last text met its length before its end token

    def __call__(self, *arrays: Any, **named: Any) -> None:
        raise UsageError("these files were exported to generate: call `generate` or `stream`")

    def generate(
        self,
        input_ids: Any = None,
        *,
        input_features: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        **options: Any,
    ) -> np.ndarray:
        """The ids that transformers' `generate` returns. The rows of a batch run in turn."""
        rows, settings = self._rows(input_ids, input_features), self._settings(options)
        starts = self._starts(decoder_input_ids, len(rows))
        masks, random = self._masks(rows, attention_mask, settings), self._source(options)
        texts = []
        for row, mask, start in zip(rows, masks, starts, strict=True):
            prompt, tokens = self._started(row, mask, start, options, random)
            if "speech" in self._described:  # transformers drops Whisper's prompt and end
                texts.append([token for token in tokens if token not in settings.ends])
            else:
                texts.append([*prompt, *tokens])
        padding = (
            settings.pad_token_id if settings.pad_token_id is not None else [*settings.ends, 0][0]
        )
        longest = max(map(len, texts))
        return np.array([text + [padding] * (longest - len(text)) for text in texts], np.int64)

    def stream(
        self,
        input_ids: Any = None,
        *,
        input_features: Any = None,
        attention_mask: Any = None,
        **options: Any,
    ) -> Iterator[int]:
        """Each new id of one text, as soon as it is known."""
        if len(rows := self._rows(input_ids, input_features)) != 1:
            raise UsageError(f"stream takes one text, not {len(rows)}")
        (mask,) = self._masks(rows, attention_mask, self._settings(options))
        return self._started(rows[0], mask, None, options, self._source(options))[1]

    def answer(self, prompt: str | Messages, **options: Any) -> Iterator[str]:
        """The answer to a text or a conversation, piece by piece."""
        return self.tokenizer.pieces(self.stream_text(prompt, **options))

    def stream_text(
        self, prompt: str | Messages, raw: bool = False, **options: Any
    ) -> Iterator[int]:
        ids = self.tokenizer.prompt(prompt, use_template=not raw)
        return self.stream(ids, attention_mask=np.ones(len(ids)), **options)

    def transcribe(self, path: str | os.PathLike[str], **options: Any) -> Iterator[str]:
        """The words in a sound file of any rate and length, piece by piece."""
        return self.tokenizer.pieces(self.stream_sound(Path(path), **options))

    def stream_sound(self, path: Path, **options: Any) -> Iterator[int]:
        features, was_cut = LogMel(self._asset("features", "take no sound")), False
        for window in features.windows(read_sound(path, features.rate)):
            yield from self.stream(input_features=window, **options)
            self.was_cut = was_cut = was_cut or self.was_cut

    @cached_property
    def tokenizer(self) -> Tokenizer:
        content = self._asset("tokenizer", "have no tokenizer, and take only ids")
        return Tokenizer(content, self._described.get("chat", {}), self._described.get("text", {}))

    def logits_along(self, prompt: np.ndarray, rest: np.ndarray, source: Any = None) -> np.ndarray:
        """After the prompt, and after each token of the rest."""
        text = Dictated(prompt[0].tolist(), rest.ravel().tolist())
        list(self._rounds(text, source))
        return np.stack(text.logits)

    def replay(self, arrays: Sequence[np.ndarray], is_raw: bool) -> list[np.ndarray]:
        """For the proof, which dictates each text."""
        return [self.logits_along(*arrays)]

    def _rounds(self, text: Text, source: Any) -> Iterator[None]:
        method = self.manifest.methods[GENERATE]
        values = dict(zip(method.inputs, (text, source), strict=False))
        return Interpreter(self.loaded.engines).rounds(method.steps, values)

    def _asset(self, key: str, lack: str) -> bytes:
        if key not in self.loaded.assets:
            raise UsageError(f"these files {lack}")
        return self.loaded.assets[key]

    def _source(self, options: Mapping[str, Any]) -> np.random.Generator:
        seed = options.get("seed")
        return self.loaded.random if seed is None else np.random.default_rng(seed)

    def _rows(self, ids: Any, features: Any) -> np.ndarray:
        blob = self.manifest.first_called.inputs[0]
        takes_ids = not blob.model_dtype.startswith("float")
        if (ids is None) == (features is None) or (takes_ids and ids is None):
            raise UsageError(f"give {blob.name}, and no other input")
        if takes_ids:
            return _id_rows(ids)
        rows = np.asarray(ids if features is None else features)
        return rows[None] if rows.ndim < len(blob.shape) else rows

    def _starts(self, given: Any, count: int) -> list[Any]:
        """For each row, the decoder's own prompt."""
        if given is None:
            return [None] * count
        if not self._has_encoder:
            raise UsageError("this model has no encoder, so it takes no decoder_input_ids")
        if len(starts := _id_rows(given)) != count:
            raise UsageError(f"decoder_input_ids must have {count} rows, not {len(starts)}")
        first, is_whole = self._described["start"], "speech" in self._described
        if self._described.get("takes_whole_prompt", is_whole) or (starts[:, :1] == first).any():
            return starts.tolist()
        return [[first, *start] for start in starts.tolist()]

    def _masks(self, rows: np.ndarray, given: Any, settings: Settings) -> np.ndarray:
        """Which ids of each row are read. The files take no mask, so the others are left out."""
        if rows.dtype.kind == "f" or rows.ndim > 2:
            if not (given is None or np.all(given) or "speech" in self._described):
                raise UsageError("the files take no attention_mask: give one row, without padding")
            return np.ones(rows.shape[:2], bool)
        padding = settings.pad_token_id
        if given is None:  # transformers takes a pad token for padding, unless it also ends a text
            finds_padding = self._described.get("finds_padding", not self._has_encoder)
            given = (rows != padding) | (padding in settings.ends or not finds_padding)
        if (masks := np.atleast_2d(given).astype(bool)).shape != rows.shape:
            raise UsageError(f"attention_mask must be {list(rows.shape)}, not {list(masks.shape)}")
        side, rising = ("right", masks[:, ::-1]) if self._has_encoder else ("left", masks)
        if (rising[:, :-1] > rising[:, 1:]).any():
            raise UsageError(
                f"padding must be on the {side}; if {padding} is a token of the text, give an "
                "attention_mask that says so"
            )
        if not (masks.all() or self._described.get("ignores_padding", True)):
            raise UsageError("padding changes this model's text: give each row alone, without it")
        return masks

    def _settings(self, options: dict[str, Any]) -> Settings:
        names = [field.name for field in fields(Settings)]
        known = [*names, "seed", *(("language", "task") if "speech" in self._described else ())]
        for name in options.keys() - {*known, "num_beams", "use_cache"}:
            raise UsageError(f"generate has no setting {name!r}{nearest_hint(name, known)}")
        if options.get("num_beams") not in (None, 1):
            raise UsageError("generate has no beam search")
        given = {**self._described["settings"], **options}
        if "max_length" in options and "max_new_tokens" not in options:
            given["max_new_tokens"] = None
        return Settings.of(given)

    def _started(
        self,
        row: np.ndarray,
        mask: np.ndarray,
        start: list[int] | None,
        options: dict[str, Any],
        random: np.random.Generator,
    ) -> tuple[list[int], Iterator[int]]:
        """The decoder's prompt, and the tokens that follow it."""
        settings = self._settings(options)
        if not mask.any():
            raise UsageError("the prompt is empty")
        prompt: list[Any] = row.tolist()
        padding, speech = int((~mask).sum()), self._described.get("speech", {})
        if self._has_encoder:
            prompt, padding = start or [self._described["start"]], 0
        if speech and start is None:
            prompt += _speech_prompt(speech, options)
        end, context = self._end_of(prompt, settings), self._described["context"]
        if len(prompt) > (room := padding + (context or math.inf)):
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and the model's context is {context}"
            )
        languages = [*(speech.get("lang_to_id") or {}).values()]
        text = Sampled(prompt, padding, end, room, settings, random, languages)
        return prompt, self._new_tokens(text, row[mask][None])

    def _new_tokens(self, text: Sampled, source: np.ndarray) -> Iterator[int]:
        self.was_cut, given = False, 0
        for _ in () if text.is_over else self._rounds(text, source):
            yield from text.new[given:]
            given = len(text.new)
        self.was_cut = not text.has_ended
        if self.was_cut and text.length < text.end and self._described.get("context_is_cut"):
            context = self._described["context"]
            raise UsageError(f"the text outgrows the {context} tokens that the files take")

    def _end_of(self, prompt: Sequence[int], settings: Settings) -> int:
        """The length at which the text stops."""
        if settings.max_new_tokens or not settings.max_length:
            return len(prompt) + (settings.max_new_tokens or _USUAL_NEW_TOKENS)
        if "speech" in self._described:  # whose max_length does not count the prompt
            return min(len(prompt) + settings.max_length, self._described["context"])
        if (end := settings.max_length) <= len(prompt):
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and max_length is {end}; give max_new_tokens"
            )
        return end


def _id_rows(ids: Any) -> np.ndarray:
    try:
        rows = np.atleast_2d(ids)
    except ValueError as error:
        raise UsageError(
            "rows of ids must be equally long: pad them, and give attention_mask"
        ) from error
    if rows.ndim != 2 or (rows.size and rows.dtype.kind not in "iu"):
        raise UsageError(f"ids must be rows of integers, not {list(rows.shape)} {rows.dtype}")
    return rows.astype(np.int64)


def _speech_prompt(speech: dict[str, Any], options: dict[str, Any]) -> list[int | None]:
    """What follows Whisper's first token. None stands for a language that is still to be found."""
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
            raise UsageError(
                f"the model has no language {language!r}{nearest_hint(name, speech['codes'])}"
            )
        prompt[0] = token
    plain = speech["no_timestamps_token_id"]
    unknown = [None] if languages and prompt[:1] in ([], [None]) else []
    return [*unknown, *(token for token in prompt if token not in (None, plain)), plain]
