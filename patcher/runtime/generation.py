"""Generates with the files of a language, vision-language or speech model."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from .audio import LogMel, read_sound
from .beams import Searched
from .caches import Cache
from .chat import Chat, Shown, as_parts, pictures_in
from .errors import UsageError, nearest_hint
from .interpreter import Interpreter
from .media import PICTURE, Medium, Tower
from .model import Loaded
from .noise import Random
from .pipelines import Pipeline
from .prompts import IN_TURN, Attachment, Prompt
from .rows import masks_of, padded, rows_of, starts_of
from .sampling import Settings
from .schedule import GENERATE, LOG_MEL
from .speech import Segment, Speech
from .texts import Chosen, Dictated, Request, Sampled, Text
from .tokenizer import Messages, Tokenizer

_USUAL_NEW_TOKENS = 20  # as in transformers
_LONGEST_REPLY = 1024  # unless the settings say otherwise
_OF_SPEECH = "language", "task", "return_timestamps", "return_segments"
_MARKS = "token_type_ids", "mm_token_type_ids"

Options = dict[str, Any]
Started = tuple[list[int], Iterator[int], list[Segment]]  # a prompt, what follows, and its times


class Generator:
    """Each call is a text of its own, and `chat` is a conversation."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.manifest = loaded, loaded.manifest
        self._described = described = self.manifest.generation or {}
        self._media = {name: Medium(**x) for name, x in described.get("media", {}).items()}
        self.was_cut = False  # whether the last text met its length before its end token

    def __call__(self, *arrays: Any, **named: Any) -> None:
        raise UsageError("these files were exported to generate: call `generate` or `stream`")

    def generate(self, input_ids: Any = None, **given: Any) -> Any:
        """The ids that transformers' `generate` returns. The rows of a batch run in turn."""
        texts, is_speech = self._texts(input_ids, given), "speech" in self._described
        whole = [[*([] if is_speech else start), *tokens] for start, tokens, _ in texts]
        ids = padded(whole, self._settings(given))
        if not given.get("return_segments"):
            return ids
        return {"sequences": ids, "segments": [[*map(asdict, each)] for *_, each in texts]}

    def stream(self, input_ids: Any = None, **given: Any) -> Iterator[int]:
        """Each new id of one text, as soon as it is certain."""
        if len(texts := self._texts(input_ids, given)) != 1:
            raise UsageError(f"stream takes one text, not {len(texts)}")
        return texts[0][1]

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """The options hold for every turn."""
        if "start" in self._described or not self._described.get("chat"):
            raise UsageError("this model has no chat template, so it cannot hold a conversation")
        self._settings(options)
        return Chat(self, system, options)

    def answer(self, prompt: str | Messages, **options: Any) -> Iterator[str]:
        """The answer to a text or a conversation, piece by piece."""
        return self.tokenizer.pieces(self.stream_text(prompt, **options))

    def stream_text(
        self, prompt: str | Messages, raw: bool = False, images: Sequence[Any] = (), **options: Any
    ) -> Iterator[int]:
        if images and not isinstance(prompt, str):
            raise UsageError("pictures go with one text; for a conversation, use `chat`")
        whole = self.prompt_of(prompt, [*map(self.shown, images)], not raw)
        return self._started(np.array([whole.ids]), whole, [], None, options)[1]

    def transcribe(self, path: str | os.PathLike[str], **options: Any) -> Iterator[str]:
        """The words in a sound file of any rate and length, piece by piece."""
        return self.tokenizer.pieces(self.stream_sound(Path(path), **options))

    def stream_sound(self, path: Path, **options: Any) -> Iterator[int]:
        return self.stream(input_features=self._features_of(path), **options)

    def segments(self, path: str | os.PathLike[str], **options: Any) -> Iterator[Segment]:
        """The same words, with the seconds at which each stretch of them starts and ends."""
        given = {"input_features": self._features_of(Path(path)), "return_timestamps": True}
        ((_, tokens, found),), count = self._texts(None, options | given), 0
        while next(tokens, None) is not None or found[count:]:
            for each in found[count : (count := len(found))]:
                yield replace(each, text="".join(self.tokenizer.pieces(each.tokens)))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        content = self._asset("tokenizer", "have no tokenizer, and take only ids")
        return Tokenizer(content, self._described.get("chat", {}), self._described.get("text", {}))

    def shown(self, picture: Any) -> Shown:
        if PICTURE not in self._media:
            self._settings({"pixel_values": None} if "lacks" in self._described else {})
            raise UsageError("this model takes no pictures")
        return self._media[PICTURE].shown(self._tower(PICTURE), picture)

    def prompt_of(
        self, text: str | Messages, pictures: Sequence[Shown] = (), use_template: bool = True
    ) -> Prompt:
        """`pictures` go with a text. Those of a conversation are in its messages."""
        chat = self._described.get("chat", {})
        if isinstance(text, str) and chat and use_template:
            text = [
                {"role": "user", "content": text, **({"pictures": pictures} if pictures else {})}
            ]
        if not isinstance(text, str):
            pictures, text = pictures_in(text), [*map(as_parts, text)] if "parts" in chat else text
        placeholder = self._media[PICTURE].placeholder if PICTURE in self._media else ""
        ids = self.tokenizer.prompt(text, use_template, placeholder, [x for _, x in pictures])
        return self._prompt(ids, [each for found, _ in pictures for each in found])

    def reply_to(self, prompt: Prompt, cache: Cache | None, options: Options) -> Chosen:
        settings = self._settings(options)
        if not (settings.max_new_tokens or "max_length" in options):
            settings = replace(settings, max_new_tokens=_LONGEST_REPLY)
        if len(prompt.ids) > (self._described["context"] or math.inf):
            raise self.full_context()
        return self._chosen(prompt, cache, self._request(prompt.ids, 0, settings, options))

    def full_context(self) -> UsageError:
        return UsageError(
            f"this turn does not fit in the model's context of {self._described['context']} "
            "tokens, and was dropped; send less, or remove earlier messages"
        )

    def tokens_of(self, text: Chosen, source: Any) -> Iterator[int]:
        given = 0
        for _ in () if text.is_over_at([]) else self._rounds(text, source):
            yield from text.new[given : (given := len(text.new))]

    def logits_along(self, prompt: np.ndarray, rest: np.ndarray, *others: Any) -> np.ndarray:
        """After the prompt, and after each token of the rest. `others` are the encoder's input, or
        pieces: each is its medium's number, and then the arguments of that medium's method."""
        attachments, waiting = [], iter(others if self._media else ())
        for name in ([*self._media][int(number)] for number in waiting):
            piece = {x.name: next(waiting) for x in self.manifest.methods[name].arguments or ()}
            attachments.append(self._media[name].attachment(self._tower(name), piece))
        whole = self._prompt(prompt[0].tolist(), attachments)
        text = Dictated(whole, Cache(self.manifest.graphs[0]), rest.ravel().tolist())
        list(self._rounds(text, others[0] if others else None))
        return np.stack(text.logits)

    def replay(self, arrays: Sequence[np.ndarray], is_raw: bool) -> list[np.ndarray]:
        """For the proof, which dictates each text."""
        return [self.logits_along(*arrays)]

    def _rounds(self, text: Text, source: Any) -> Iterator[None]:
        method = self.manifest.methods[GENERATE]
        values = dict(zip(method.inputs, (text, source), strict=False))
        return Interpreter(self.loaded.engines, carried=text.carried).rounds(method.steps, values)

    def _tower(self, name: str) -> Tower:
        return Pipeline(self.loaded)[name]

    def _asset(self, key: str, lack: str) -> bytes:
        if key not in self.loaded.assets:
            raise UsageError(f"these files {lack}")
        return self.loaded.assets[key]

    def _features_of(self, path: Path) -> np.ndarray:
        if not (sound := self._described.get("sound")):
            features = LogMel(self._asset("features", "take no sound"))
            return features.of(read_sound(path, features.rate))
        samples = read_sound(path, sound["rate"])
        whole = np.pad(samples, (0, max(sound["window"] - len(samples), 0)))
        return np.asarray(*Interpreter(self.loaded.engines).call(LOG_MEL, [whole[None]]))

    def _attachments(self, given: Options) -> list[Attachment]:
        used = {name: x for name, x in self._media.items() if given.get(x.data) is not None}
        return [
            each for name, x in used.items() for each in x.attachments(self._tower(name), given)
        ]

    def _prompt(
        self, ids: list[int], found: Sequence[Attachment], is_marked: bool = True
    ) -> Prompt:
        return Prompt(ids, found, self._described.get("positions", [IN_TURN]), is_marked)

    def _texts(self, ids: Any, given: Options) -> list[Started]:
        described, settings = self._described, self._settings(given)
        features = None if self._media else given.get("input_features")
        rows = rows_of(self.manifest.first_called.inputs[0], ids, features)
        starts = starts_of(described, given.get("decoder_input_ids"), len(rows))
        masks = masks_of(described, rows, given.get("attention_mask"), settings)
        if given.get("seed") is not None:  # the rows draw from one stream
            given = given | {"seed": Random(given["seed"])}
        if "speech" in described:
            return [
                self._heard(row, start, given) for row, start in self._sounds(rows, starts, given)
            ]
        is_marked, waiting, texts = self._is_marked(rows, given), self._attachments(given), []
        for number, (row, mask, start) in enumerate(zip(rows, masks, starts, strict=True), 1):
            source, prompt = row[mask][None], None
            if "start" not in described:
                own = _taken_for(row, waiting) if number < len(rows) else waiting
                prompt = self._prompt(source[0].tolist(), own, is_marked)
            texts.append(self._started(source, prompt, row[~mask].tolist(), start, given))
        return texts

    def _is_marked(self, rows: np.ndarray, given: Options) -> bool:
        """As in transformers, some models must be told which tokens are a picture's."""
        if (name := self._described.get("marks")) is None or given.get(name) is None:
            return name is None
        marks, tokens = np.atleast_2d(given[name]), [x.token for x in self._media.values()]
        if marks.any() and not np.array_equal(marks != 0, np.isin(rows, tokens)):
            raise UsageError(f"{name} must mark the tokens of pictures and sounds, and no others")
        return bool(marks.any())

    def _settings(self, options: Options) -> Settings:
        known = [*(field.name for field in fields(Settings)), "seed"]
        known += _OF_SPEECH if "speech" in self._described else ()
        known += [name for x in self._media.values() for name in (*x.inputs, *_MARKS)]
        known += "input_features", "attention_mask", "decoder_input_ids"
        for name in options.keys() & (lacks := self._described.get("lacks", {})).keys():
            raise UsageError(f"these files cannot take {name}: {lacks[name]}")
        for name in options.keys() - {*known, "use_cache"}:
            raise UsageError(f"generate has no setting {name!r}{nearest_hint(name, known)}")
        given = {**self._described["settings"], **options}
        if "max_length" in options and "max_new_tokens" not in options:
            given["max_new_tokens"] = None
        return Settings.of(given)

    def _started(
        self,
        source: np.ndarray,
        prompt: Prompt | None,
        padding: list[int],
        start: list[int] | None,
        options: Options,
    ) -> Started:
        """With an encoder, the decoder's prompt is `start`, and else it is `prompt`."""
        if "start" in self._described:
            prompt, padding = Prompt(start or [self._described["start"]]), []
        if not (prompt and prompt.ids):
            raise UsageError("the prompt is empty")
        request = self._request(
            padding + prompt.ids, len(padding), self._settings(options), options
        )
        if source.dtype.kind != "f":
            request = replace(request, source=padding + source[0].tolist())
        return request.start, self._ended(self._chosen(prompt, None, request), source), []

    def _sounds(self, rows: np.ndarray, starts: list[Any], given: Options) -> Iterator[Any]:
        """The rows of a batch of long sounds end where their mask does."""
        is_padded = len(rows) > 1 and rows.shape[-1] > self._window
        if is_padded and given.get("attention_mask") is None:
            raise UsageError("a batch of long sounds needs an attention_mask")
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            yield (
                row[..., : int(given["attention_mask"][number].sum()) if is_padded else None],
                start,
            )

    @property
    def _window(self) -> int:
        return int(self.manifest.first_called.inputs[0].shape[-1])

    def _heard(self, features: np.ndarray, start: list[Any] | None, options: Options) -> Started:
        speech = Speech(self._described["speech"], options, features[None], self._window)
        start, settings = (
            start or [self._described["start"], *speech.prompt()],
            self._settings(options),
        )
        stamps = partial(speech.keep_stamps_in_order, [*settings.ends, 0][0])
        request = self._request(start, 0, settings, options)
        request = replace(request, languages=speech.languages)
        request = replace(request, adjust=stamps) if speech.has_stamps else request
        cuts = []

        def read(window: np.ndarray) -> Iterator[int]:
            text = self._chosen(Prompt(start[: [*start, None].index(None)]), None, request)
            yield from (x for x in self._ended(text, window) if x not in settings.ends)
            cuts.append(self.was_cut)
            self.was_cut = any(cuts)

        return start, speech.tokens(read), speech.segments

    def _request(
        self, start: list[Any], padding: int, settings: Settings, options: Mapping[str, Any]
    ) -> Request:
        end, context = self._end_of(start, settings), self._described["context"]
        if len(start) > (room := padding + (context or math.inf)):
            raise UsageError(
                f"the prompt has {len(start)} tokens, and the model's context is {context}"
            )
        seed = self.loaded.random if options.get("seed") is None else options["seed"]
        random = seed if isinstance(seed, Random) else Random(seed)
        return Request(start, end, room, settings, random, start)

    def _chosen(self, prompt: Prompt, cache: Cache | None, request: Request) -> Chosen:
        kind = Searched if request.settings.num_beams > 1 else Sampled
        return kind(prompt, cache or Cache(self.manifest.graphs[0]), request)

    def _ended(self, text: Chosen, source: np.ndarray) -> Iterator[int]:
        self.was_cut = False
        yield from self.tokens_of(text, source)
        self.was_cut = not text.has_ended
        if text.is_full and self._described.get("context_is_cut"):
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


def _taken_for(row: np.ndarray, waiting: list[Attachment]) -> list[Attachment]:
    """Removes the attachments that this row of a batch has the tokens for."""
    taken: list[Attachment] = []
    for each in [*waiting]:
        if sum(len(x.features) for x in taken if x.token == each.token) < (row == each.token).sum():
            taken.append(each)
            waiting.remove(each)
    return taken
