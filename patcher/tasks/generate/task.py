"""A model that generates, as its parts, with the texts that prove them together."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patcher.capture.origins import Locator
from patcher.capture.patch_engine import kernel_fallbacks
from patcher.capture.state import rolled_back
from patcher.errors import ExportError, UsageError, summarize
from patcher.net.linear import as_inner_products
from patcher.report.findings import Finding
from patcher.runtime.caches import ALIGNED_TOKENS
from patcher.runtime.manifest import ATTACHED, IS_ATTACHED, MARKS
from patcher.sources.subject import Subject
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.media import Media, special_tokens
from patcher.tasks.generate.probes import with_habits
from patcher.tasks.generate.settings import context_of, generation_settings
from patcher.tasks.generate.steps import DECODER, ENCODER, NEXT, Decoder, Encoder, next_cache
from patcher.tasks.generate.towers import kinds_of
from patcher.tasks.plan import Part
from patcher.verify.fresh import Spread, draw
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial

# Earlier tokens and new ones. The first two examples make both dynamic.
_CALLS = (5, 3), (8, 6), (0, 1), (1, 1), (0, 4), (7, 8)
_STEPS = 24  # ncnn's first allocation holds 16 tokens
_LONG_PROMPT, _STEPS_AFTER_LONG = 150, 8  # more than the loader reads in one call
_MADE_UP_TEXTS, _FIRST_TOKENS = 8, 8
_MOST_CALLS = 2.5  # for two tokens of a recurrent model, over those for one
_SAME_LOGITS = 1e-4  # of the largest
_WIDEST_WINDOW = 8192  # that a prompt is made to outgrow


@dataclass(frozen=True)
class Text:
    ids: Tensor  # of the decoder
    source: Tensors  # of the encoder, if there is one


@dataclass(frozen=True)
class Retreat:
    """What earlier attempts have shown cannot be had."""

    is_plain: bool = False  # a window's cache keeps growing, and a recurrent model reads one token
    left_out: dict[str, str] = field(default_factory=dict)  # kinds of attachment, with the cause

    def without(self, kind: str, error: ExportError) -> "Retreat":
        cause = next(x for x in error.findings if x.is_error)
        why = ": ".join(filter(None, (cause.origin.place, cause.message, cause.why)))
        return replace(self, left_out={**self.left_out, kind: why})


class _Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        return function(*args, **kwargs or {})


class Generating:
    """`subject` is the model as it is called. It must stay borrowed while this is in use."""

    def __init__(self, subject: Subject, retreat: Retreat) -> None:
        model: Any = subject.root
        self.subject, self.model = subject, model
        self._rng, self._notes = np.random.default_rng(0), subject.reference_notes
        self._vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        padding = getattr(model.config, "pad_token_id", None) or 0
        self._unusual = [padding, *(special_tokens(model.config) if kinds_of(model) else ())]
        self._sources = self._sources_in(subject) if self.model.config.is_encoder_decoder else []
        source = self._sources[0] if self._sources else {}
        self.decoder = self._running(Decoder, self.model, self._ids(4), source)
        self.context = context_of(self.model.config)
        form = self.decoder.form
        self.described = generation_settings(self.model)
        if self.context and (steady := self._steady_length(self.context)) < self.context:
            self.context = steady
        self.described["context"] = self.context
        limit = min(self.context or _WIDEST_WINDOW * 2, _WIDEST_WINDOW * 2) - _STEPS_AFTER_LONG
        windows = {x: n for x, n in form.windows.items() if n <= _WIDEST_WINDOW} if form else {}
        self._window = max((n for n in windows.values() if n <= limit), default=0)
        self._longest = limit
        self.decoder.reads_chunks = not retreat.is_plain and self._has_cheap_chunks(source)
        if not retreat.is_plain:
            self.decoder.windows = {x: n for x, n in windows.items() if n + ALIGNED_TOKENS <= limit}
        is_chunked = form and form.state and self.decoder.reads_chunks
        self.has_further_forms = bool(self.decoder.windows or is_chunked)
        if not self.decoder.keyword and model.generation_config.use_cache is not False:
            self._require_the_same_without_a_cache(source)
        with_habits(self.described, self.decoder, source, self._ids(5), self._running)
        message = "there is no cache, so each step reads the whole text again"
        lack = Finding("no-cache", message, "warning", why=self.decoder.why_no_cache)
        example = dict(zip(subject.names, subject.examples[0], strict=True))
        self.media = Media(
            self.decoder, self.described, example, retreat.left_out, self._ids, self._running
        )
        self.findings = [*([] if form else [lack]), *self.media.findings]

    def parts(self) -> list[Part]:
        encoder, form = Encoder(self.decoder), self.decoder.form
        encoded = [self._running(encoder, **source) for source in self._sources] or [{}]
        calls = [*_CALLS, *([(self._window + 2, 1)] if self._window else ())]
        examples = [
            self._example(earlier, new, encoded[number % len(encoded)], number)
            for number, (earlier, new) in enumerate(calls)
        ]
        state = {path: NEXT + path for path in (form.state if form else ())}
        first, second, *others = examples
        decoder = Part(DECODER, Subject(self.decoder, first, second, others), state)
        if form:
            decoder = replace(decoder, takes_random_inputs=False, own_pass=as_inner_products)
        if not self._sources:
            return [decoder]
        source, longer = self._sources[0], self._sources[1] if self._sources[1:] else None
        return [decoder, Part(ENCODER, Subject(encoder, source, longer))]

    def texts(self) -> TestSet:
        """What the model's own `generate` makes of a few prompts, with its own cache."""
        widest = self._window + ALIGNED_TOKENS * bool(self.decoder.windows)
        long = min(max(_LONG_PROMPT, widest - _STEPS_AFTER_LONG // 2), self._longest)
        lengths = (1, min(_STEPS, self._longest)), (7, 4), (long, _STEPS_AFTER_LONG)
        sources = self._sources or [{}]
        trials = [
            self._running(self._text, self._ids(prompt), steps, sources[number % len(sources)])
            for number, (prompt, steps) in enumerate(lengths)
        ]
        if self.media.found:
            inputs = self._running(self.media.inputs)
            trials.append(self._running(self._text, inputs["input_ids"], 4, {}, None, inputs))
        why = "each call matches by itself, so the cache is not carried as the model carries it"
        return TestSet(["logits"], trials, why_it_may_fail=why)

    def made_up_inputs(self) -> list[Tensors]:
        """For want of calibration data. A decoder is given what it writes itself."""
        if self._sources:
            return [self._like(self._sources[0]) for _ in range(_MADE_UP_TEXTS)]
        trials = (
            self._running(self._text, self._ids(2), min(_STEPS, self._longest), {})
            for _ in range(_MADE_UP_TEXTS)
        )
        return [{"input_ids": torch.cat(trial.inputs, 1)} for trial in trials]

    def text_for(self, inputs: Tensors) -> Text:
        """An encoder's input is followed by the model's own answer."""
        if (name := self.model.main_input_name) not in inputs:
            raise UsageError(f"each calibration sample must have {name}")
        if not self._sources:
            return Text(torch.atleast_2d(inputs[name])[:1, : self.context].long(), {})
        source, known = {name: inputs[name][:1]}, self.model.generation_config
        start = torch.tensor([[known.decoder_start_token_id or known.bos_token_id or 0]])
        ids = torch.cat(self._running(self._text, start, _STEPS, source).inputs[:2], 1)
        ends = np.flatnonzero(np.isin(ids[0, 2:], known.eos_token_id))
        return Text(ids[:, : ends[0] + 3] if ends.size else ids, source)

    def calls_for(self, texts: Iterable[Text]) -> Iterator[Tensors]:
        """The decoder's arguments, as it reads these."""
        form = self.decoder.form
        for text in texts:
            encoded = self._running(Encoder(self.decoder), **text.source) if text.source else {}
            cache = form.empty() if form else {}
            pieces = text.ids.split(1, 1) if self.decoder.reads_one_token else [text.ids]
            for earlier, piece in enumerate(pieces[:_STEPS]):
                yield (arguments := self.decoder.arguments(piece, earlier, cache | encoded))
                if self.decoder.reads_one_token:
                    cache = next_cache(self._running(self.decoder, **arguments))

    def _like(self, source: Tensors) -> Tensors:
        return {
            name: draw(x, x.shape, self._vocabulary, Spread.WIDE, self._rng)
            if x.is_floating_point()
            else self._ids(x.shape[1])
            for name, x in source.items()
        }

    def _has_cheap_chunks(self, source: Tensors) -> bool:
        """Single tokens go through the graph for chunks too, so it must not have a long loop."""
        if source or not (self.decoder.form and self.decoder.form.state):
            return False

        def calls_for(count: int) -> int:
            made = self.decoder.call_model(self._ids(3), use_cache=True)[self.decoder.keyword]
            with _Counting() as counting:
                self.decoder.call_model(self._ids(count), **{self.decoder.keyword: made})
            return counting.calls

        with suppress(ExportError):
            return self._running(calls_for, 2) <= _MOST_CALLS * self._running(calls_for, 1)
        return False

    def _steady_length(self, longest: int) -> int:
        """Some rotary positions change for every token once the text is long, which a cache and a
        prompt that is read in pieces cannot follow. This is the length before that."""
        if not self.decoder.takes_positions or longest <= _FIRST_TOKENS:
            return longest
        ids = self._ids(_FIRST_TOKENS + 1)

        def first_logits(length: int) -> Tensor:
            positions = torch.tensor([[*range(_FIRST_TOKENS), length - 1]])
            options = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
            return self._running(self.decoder.call_model, ids, **options).logits[0, :-1]

        def has_changed(length: int) -> bool:
            with suppress(ExportError):  # the graph itself bounds a table of positions
                gaps = first_logits(length) - short
                return bool(gaps.abs().max() > _SAME_LOGITS * short.abs().max())
            return False

        short, lengths = first_logits(_FIRST_TOKENS + 1), range(_FIRST_TOKENS + 1, longest + 1)
        # A model that is not causal has no cache, and reads its whole text at once.
        if not (self.decoder.form and has_changed(longest)):
            return longest
        return _FIRST_TOKENS + bisect_left(lengths, True, key=has_changed)

    def _require_the_same_without_a_cache(self, source: Tensors) -> None:
        """`generate` may count on a cache that the model does not keep, and drop earlier text."""
        prompt = self._ids(4)
        (usual,), (whole,) = (
            self._running(self._text, prompt, 3, source, use_cache).expected
            for use_cache in (True, False)
        )
        if not np.allclose(usual, whole, atol=_SAME_LOGITS * np.abs(whole).max()):
            message = "the model's own `generate` loses the earlier tokens"
            why = "it relies on a cache, and the model returns none"
            advice = "load the model with is_decoder=True, or set generation_config.use_cache=False"
            raise ExportError([Finding("model-failed", message, why=why, next=advice)])

    def _text(
        self,
        prompt: Tensor,
        steps: int,
        source: Tensors,
        use_cache: bool | None = None,
        attached: Tensors | None = None,
    ) -> Trial:
        from transformers import GenerationConfig, GenerationMixin

        use_cache = bool(self.decoder.keyword) if use_cache is None else use_cache
        known = self.model.generation_config
        start = {"decoder_start_token_id": int(prompt[0, 0])} if source else {}
        self.model.generation_config = GenerationConfig(  # plain, and undone by `_running`
            max_new_tokens=steps, use_cache=use_cache, output_logits=True,
            return_dict_in_generate=True, pad_token_id=known.pad_token_id, **start,
        )  # fmt: skip
        inputs = {"decoder_input_ids" if source else "input_ids": prompt, **source}
        if "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        # A model's own `generate`, such as Whisper's, adds only its prompt and its segments.
        result = GenerationMixin.generate(self.model, **inputs | (attached or {}))
        label = f"{steps} steps after a prompt of {prompt.shape[1]}"
        others = [*source.values()]
        for number, found in enumerate(self.media.found) if attached else ():
            label += f" {'and' if number else 'with'} {found.tower.kind}s"
            for piece in replace(found, examples=[attached or {}]).pieces():
                others += [torch.tensor(number), *piece.values()]
        rest = result.sequences[:, prompt.shape[1] : -1]
        return Trial(label, [prompt, rest, *others], [torch.cat(result.logits).numpy()])

    def _example(self, earlier: int, new: int, encoded: Tensors, number: int) -> Tensors:
        """The decoder's arguments, with a cache that it has filled itself."""
        if not (form := self.decoder.form):
            return self._attached(self.decoder.arguments(self._ids(earlier + new), 0, encoded))
        cache, real = form.empty(), min(earlier, _CALLS[1][0])
        for place, token in enumerate(self._ids(real).split(1, 1) if real else ()):
            arguments = self.decoder.arguments(token, place, cache | encoded)
            cache = next_cache(self._running(self.decoder, **arguments))
        # In the first two, each window has dropped some tokens, so that it has a size of its own.
        windows = sorted({*self.decoder.windows.values()}) if number < 2 else []
        dropped = {window: (n + 1) * (2 + 3 * number) for n, window in enumerate(windows)}
        earlier += max(dropped.values(), default=0)
        for path in form.growing:
            kept = earlier - dropped.get(self.decoder.windows.get(path, 0), 0)
            cache[path] = cache[path].index_select(-2, torch.arange(kept + 1) % (real + 1))
        ids = self._ids(1 if self.decoder.reads_one_token else new)
        return self._attached(self.decoder.arguments(ids, earlier, cache | encoded))

    def _attached(self, arguments: Tensors) -> Tensors:
        """With a real picture's rows in the place of the inner tokens."""
        if self.decoder.attaching and (count := arguments["input_ids"].shape[1] - 2) > 0:
            rows = self.media.rows
            arguments[ATTACHED][0, 1:-1] = rows[torch.arange(count) % len(rows)]
            for name in arguments.keys() & {IS_ATTACHED, MARKS}:
                arguments[name][0, 1:-1] = 1
            if len(positions := arguments.get("position_ids", rows[:1])) > 1:
                positions += torch.arange(len(positions))[:, None] * torch.arange(count + 2) % 3
        return arguments

    def _sources_in(self, subject: Subject) -> list[Tensors]:
        name = self.model.main_input_name
        if name == "input_ids":
            return [{name: self._ids(length)} for length in (9, 14)]
        if name not in subject.names:
            raise UsageError(f"task=generate needs an example of the encoder's {name}")
        return [{name: example[subject.names.index(name)][:1]} for example in subject.examples[:2]]

    def _ids(self, length: int) -> Tensor:
        """Without the padding token, which some models give no position."""
        ordinary = np.setdiff1d(np.arange(self._vocabulary), self._unusual)
        return torch.from_numpy(self._rng.choice(ordinary, (1, length)))

    def _running(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with (
                rolled_back(self.model),
                kernel_fallbacks(self.model, self._notes),
                torch.no_grad(),
            ):
                return function(*args, **kwargs)
        except Exception as error:
            message = "the model fails to generate in PyTorch"
            origin = Locator(self.model).of_error(error)
            raise ExportError(
                [Finding("model-failed", message, "error", origin, summarize(error))]
            ) from error
