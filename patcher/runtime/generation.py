"""Generates with the files of a language or speech model."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from patcher.errors import UsageError, nearest_hint
from patcher.runtime.audio import LogMel, read_sound
from patcher.runtime.decoding import Decoding
from patcher.runtime.graph import Graph
from patcher.runtime.sampling import Settings, pick
from patcher.runtime.text import Messages, Tokenizer

_USUAL_NEW_TOKENS = 20  # as in transformers


class Generator:
    """Each call is a text of its own."""

    def __init__(self, decoder: Graph, encoder: Graph | None) -> None:
        self.manifest, self._decoder, self._encoder = decoder.manifest, decoder, encoder
        self._described = decoder.manifest.generation or {}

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
        rows = self._rows(input_ids, input_features)
        starts = [None] * len(rows) if decoder_input_ids is None else _id_rows(decoder_input_ids)
        masks = None if attention_mask is None else np.atleast_2d(attention_mask).astype(bool)
        if len(starts) != len(rows):
            raise UsageError(f"decoder_input_ids must have {len(rows)} rows, not {len(starts)}")
        if masks is not None and rows.ndim == 2 and masks.shape != rows.shape:
            raise UsageError(f"attention_mask must be {list(rows.shape)}, not {list(masks.shape)}")
        settings, texts = self._settings(options), []
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            kept = row if masks is None or row.ndim > 1 else row[masks[number]]
            prompt, tokens = self._started(kept, start, options)
            if "speech" in self._described:  # transformers drops Whisper's prompt and end
                texts.append([token for token in tokens if token not in settings.ends])
            else:
                texts.append([*(prompt if self._encoder else row), *tokens])
        padding = (
            settings.pad_token_id if settings.pad_token_id is not None else [*settings.ends, 0][0]
        )
        longest = max(map(len, texts))
        return np.array([text + [padding] * (longest - len(text)) for text in texts], np.int64)

    def stream(
        self, input_ids: Any = None, *, input_features: Any = None, **options: Any
    ) -> Iterator[int]:
        """Each new id of one text, as soon as it is known."""
        if len(rows := self._rows(input_ids, input_features)) != 1:
            raise UsageError(f"stream takes one text, not {len(rows)}")
        return self._started(rows[0], None, options)[1]

    def answer(self, prompt: str | Messages, **options: Any) -> Iterator[str]:
        """The answer to a text or a conversation, piece by piece."""
        return self.tokenizer.pieces(self.stream(self.tokenizer.prompt(prompt), **options))

    def transcribe(self, path: str | os.PathLike[str], **options: Any) -> Iterator[str]:
        """The words in a sound file of any rate and length, piece by piece."""
        return self.tokenizer.pieces(self.stream_sound(Path(path), **options))

    def stream_sound(self, path: Path, **options: Any) -> Iterator[int]:
        features = LogMel(self._beside("features", "take no sound"))
        for window in features.windows(read_sound(path, features.rate)):
            yield from self.stream(input_features=window, **options)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        path = self._beside("tokenizer", "have no tokenizer, and take only ids")
        return Tokenizer(path, self._described.get("chat", {}))

    def logits_along(self, prompt: np.ndarray, rest: np.ndarray, source: Any = None) -> np.ndarray:
        """After the prompt, and after each token of the rest."""
        decoding = Decoding(self._decoder, self._encoder, source)
        pieces = [prompt[0].tolist(), *rest.reshape(-1, 1).tolist()]
        return np.stack([decoding.feed(piece) for piece in pieces])

    def _beside(self, key: str, lack: str) -> Path:
        if key not in self._described:
            raise UsageError(f"these files {lack}")
        return self._decoder.folder / self._described[key]

    def _rows(self, ids: Any, features: Any) -> np.ndarray:
        blob = (self._encoder or self._decoder).manifest.inputs[0]
        takes_ids = not blob.model_dtype.startswith("float")
        if (ids is None) == (features is None) or (takes_ids and ids is None):
            raise UsageError(f"give {blob.name}, and no other input")
        if takes_ids:
            return _id_rows(ids)
        rows = np.asarray(ids if features is None else features)
        return rows[None] if rows.ndim < len(blob.shape) else rows

    def _settings(self, options: dict[str, Any]) -> Settings:
        names = [field.name for field in fields(Settings)]
        known = [*names, "seed", *(("language", "task") if "speech" in self._described else ())]
        for name in options.keys() - {*known, "num_beams", "use_cache"}:
            raise UsageError(f"generate has no setting {name!r}{nearest_hint(name, known)}")
        if options.get("num_beams", 1) != 1:
            raise UsageError("generate has no beam search")
        given = {**self._described["settings"], **options}
        if "max_length" in options and "max_new_tokens" not in options:
            given["max_new_tokens"] = None
        return Settings(**{name: given[name] for name in names if name in given})

    def _started(
        self, row: np.ndarray, start: Any, options: dict[str, Any]
    ) -> tuple[list[int], Iterator[int]]:
        """The decoder's prompt, and the tokens that follow it."""
        settings = self._settings(options)
        if not row.size:
            raise UsageError("the prompt is empty")
        decoding = Decoding(self._decoder, self._encoder, row[None])
        prompt, fed = row.tolist(), 0
        if self._encoder:
            first, prompt = self._described["start"], [] if start is None else start.tolist()
            prompt = prompt if prompt[:1] == [first] else [first, *prompt]
        if "speech" in self._described and start is None:
            logits, fed = decoding.feed(prompt), 1
            prompt += _speech_prompt(self._described["speech"], options, logits)
        end = self._end_of(prompt, settings)
        random = np.random.default_rng(options.get("seed", self._decoder.random))

        def tokens(text: list[int], fed: int) -> Iterator[int]:
            while len(text) < end and (len(text) == len(prompt) or text[-1] not in settings.ends):
                logits, fed, new = decoding.feed(text[fed:]), len(text), len(text) - len(prompt)
                text.append(pick(logits, text, new, len(text) == end - 1, settings, random))
                yield text[-1]

        return prompt, tokens(list(prompt), fed)

    def _end_of(self, prompt: Sequence[int], settings: Settings) -> int:
        """The length at which the text stops, which is at the end of the context at the latest."""
        context = self._described["context"]
        if context and len(prompt) > context:
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and the model's context is {context}"
            )
        if settings.max_new_tokens or not settings.max_length:
            end = len(prompt) + (settings.max_new_tokens or _USUAL_NEW_TOKENS)
        elif (end := settings.max_length) <= len(prompt):
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, and max_length is {end}; give max_new_tokens"
            )
        return min(end, context + 1) if context else end


def _id_rows(ids: Any) -> np.ndarray:
    try:
        rows = np.atleast_2d(ids)
    except ValueError as error:
        raise UsageError(
            "rows of ids must be equally long: pad them, and give attention_mask"
        ) from error
    if rows.ndim != 2 or (rows.size and rows.dtype.kind not in "iu"):
        raise UsageError(f"ids must be rows of integers, not {list(rows.shape)} {rows.dtype}")
    return rows


def _speech_prompt(
    speech: dict[str, Any], options: dict[str, Any], logits: np.ndarray
) -> list[int]:
    """What follows Whisper's first token. Its `logits` tell the language, unless one is given."""
    language, task = (options.get(key) or speech.get(key) for key in ("language", "task"))
    languages, tasks = speech.get("lang_to_id"), speech.get("task_to_id", {})
    if not languages:
        if options.get("language") or options.get("task"):
            raise UsageError("this model knows only English, and takes no language or task")
        return [speech["no_timestamps_token_id"]]
    if language:
        name = language.lower().strip("<|>")
        if (token := languages.get(f"<|{speech['codes'].get(name, name)}|>")) is None:
            raise UsageError(
                f"the model has no language {language!r}{nearest_hint(name, speech['codes'])}"
            )
    else:
        token = max(languages.values(), key=logits.__getitem__)
    if (task or "transcribe") not in tasks:
        raise UsageError(f"task must be {' or '.join(tasks)}, not {task!r}")
    return [token, tasks[task or "transcribe"], speech["no_timestamps_token_id"]]
