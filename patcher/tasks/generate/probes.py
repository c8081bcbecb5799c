"""Compares the runtime's way of generating with the model's own `generate`, on a few prompts.

Both get their logits from PyTorch, so whatever differs is a setting or a habit of the library,
whether or not we have heard of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.errors import ExportError, UsageError
from patcher.report.findings import Finding
from patcher.runtime.sampling import Settings, candidates
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.in_torch import InTorch
from patcher.tasks.generate.steps import Decoder

_STEPS = 4
_GREEDY = {"max_new_tokens": _STEPS, "do_sample": False, "num_beams": 1}
_SAME_SCORES = 2e-3  # of the largest
_SAME_CHANCES = 0.02  # in all


def with_habits(
    described: dict[str, Any], decoder: Decoder, source: Tensors, ids: Tensor, run: Callable
) -> dict[str, Any]:
    """Adds what the probes show of padding and prompts. `run` calls a function of the model's."""
    name, settings = decoder.model.main_input_name, Settings.of(described["settings"])
    plain = source or {"input_ids": ids}
    if name == "input_ids":
        plain = {**plain, "attention_mask": torch.ones_like(plain[name])}

    def choose(key: str, values: Sequence[bool], inputs: Tensors) -> bool:
        wanted = run(_own_steps, decoder.model, inputs)
        for value in values:
            if not run(_difference, {**described, key: value}, decoder, inputs, wanted):
                described[key] = value
                return True
        return False

    wanted = run(_own_steps, decoder.model, plain)
    difference = run(_difference, described, decoder, plain, wanted)
    if not difference and settings.do_sample and "speech" not in described:
        difference = run(_sampling_difference, decoder.model, plain, wanted[0][1], settings)
    if not difference and settings.num_beams > 1:
        difference = run(_search_difference, described, decoder, plain)
    prompted = {**plain, "decoder_input_ids": ids[:, :2]}
    if source and not (difference or choose("takes_whole_prompt", (False, True), prompted)):
        difference = "a prompt for the decoder is read otherwise"
    if difference:
        message = (
            f"the runtime's text would not be that of the model's own `generate`: {difference}"
        )
        why = "the runtime lacks a setting of the generation config, or a step of the model"
        raise ExportError([Finding("generation-setting", message, why=why)])
    if name == "input_ids":
        sides, padding = (0, 3) if source else (3, 0), settings.pad_token_id
        padded = {
            key: torch.nn.functional.pad(x, sides, value=padding or 0 if key == name else 0)
            for key, x in plain.items()
        }
        described["ignores_padding"] = choose("ignores_padding", (True,), padded)
        if padding is not None and not choose("finds_padding", (False, True), {name: padded[name]}):
            described |= {"finds_padding": True, "ignores_padding": False}
    return described


def _own_steps(model: Any, inputs: Tensors) -> list[tuple[list[int], np.ndarray]]:
    """At each step, the text so far and the scores of the next token."""
    steps = []

    def note(text: Tensor, scores: Tensor) -> Tensor:
        steps.append((text[0].tolist(), scores[0].numpy().copy()))
        return scores

    model.generate(**inputs, **_GREEDY, logits_processor=[note])
    return steps[:_STEPS]


def _difference(
    described: dict[str, Any],
    decoder: Decoder,
    inputs: Tensors,
    wanted: list[tuple[list[int], np.ndarray]],
) -> str:
    name = decoder.model.main_input_name
    given = {key: x.numpy() for key, x in inputs.items()}
    first = given.pop(name)
    generator = InTorch(described, decoder, _source_in(decoder, inputs))
    try:
        (text,) = generator.generate(first, **given, **_GREEDY)
    except UsageError as error:
        return str(error)
    # Whisper may go on to a second window, and its prompt is not in its result.
    is_speech, seen = "speech" in described, generator.chosen_from
    seen = seen[:_STEPS] if is_speech else seen
    if len(seen) != len(wanted):
        return f"it has {len(seen)} new tokens, and not {len(wanted)}"
    if not is_speech and text.tolist()[:-1] != wanted[-1][0]:
        return f"it starts with {text.tolist()[:-1]}, and not with {wanted[-1][0]}"
    for step, (ours, (_, scores)) in enumerate(zip(seen, wanted, strict=True)):
        if not are_alike(ours, scores):
            return f"the scores differ at new token {step + 1}"
    return ""


def _search_difference(described: dict[str, Any], decoder: Decoder, inputs: Tensors) -> str:
    options = {"max_new_tokens": 2 * _STEPS, "do_sample": False}
    wanted = decoder.model.generate(**inputs, **options)[0].tolist()
    given = {key: x.numpy() for key, x in inputs.items()}
    generator = InTorch(described, decoder, _source_in(decoder, inputs))
    ours = generator.generate(given.pop(decoder.model.main_input_name), **given, **options)
    return "" if ours[0].tolist() == wanted else f"its beams find {ours[0]}, and not {wanted}"


def _source_in(decoder: Decoder, inputs: Tensors) -> Tensors:
    name = decoder.model.main_input_name
    return {name: inputs[name]} if decoder.model.config.is_encoder_decoder else {}


def are_alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A shift of all the scores changes no choice."""
    a, b = (np.where(x > -1e30, x - x.max(), -np.inf) for x in (ours, theirs))
    largest = max(np.abs(x[x > -1e30]).max(initial=0) for x in (ours, theirs))
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=_SAME_SCORES * largest)


def _sampling_difference(
    model: Any, inputs: Tensors, scores: np.ndarray, settings: Settings
) -> str:
    """`scores` are those of the first new token, before sampling narrows them."""
    options = {"max_new_tokens": _STEPS, "output_scores": True, "return_dict_in_generate": True}
    gaps = (
        model.generate(**inputs, **options, num_beams=1).scores[0][0].double().softmax(-1).numpy()
    )
    tokens, chances = candidates(scores, settings)
    gaps[tokens] -= chances
    # Equal scores at the edge of the top k or top p may be cut off on one side alone.
    is_same = np.abs(gaps).sum() <= _SAME_CHANCES + 2 * chances[-1] * (chances.size < scores.size)
    return "" if is_same else "it samples with other chances"
