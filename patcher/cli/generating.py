"""The `generate` command, which needs no torch."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patcher.cli.output import Output
from patcher.errors import UsageError
from patcher.runtime.generation import Generator
from patcher.runtime.loader import load

_MOST_TOKENS = 400  # unless the option says otherwise


def generate_text(
    model: Any,
    text: str | None,
    audio: Path | None,
    raw: bool,
    options: dict[str, Any],
    shown: Output,
) -> None:
    if not isinstance(model, Generator):
        raise UsageError("these files do not generate; convert the model with --task generate")
    options = {"max_new_tokens": _MOST_TOKENS, **options}
    if options.keys() & {"temperature", "top_k", "top_p"}:
        options["do_sample"] = options.get("temperature") != 0
    if audio:
        ids = model.stream_sound(audio, **options)
    else:
        ids = model.stream_text(text or "", raw, **options)
    times, pieces = [time.perf_counter()], []

    def timed(tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.pieces(timed(ids)):
        pieces.append(piece)
        shown.stream(piece)
    shown.stream("\n")
    count, first = len(times) - 1, times[1] - times[0]
    speed = (count - 1) / (times[-1] - times[1]) if count > 1 else 1 / first
    result = {"text": "".join(pieces), "tokens": count, "tokens_per_second": speed}
    summary = f"{count} tokens, the first after {first:.2f} s; {speed:.1f} tokens a second"
    if model.was_cut:
        is_full = not audio and count < options["max_new_tokens"]
        cause = "the model's context is full" if is_full else "--max-new-tokens allows more"
        summary = f"The text was cut before its end: {cause}. {summary}"
    shown.add_result({**result, "was_cut": model.was_cut}, summary)


def opened(stem: str, text: str | None, audio: Path | None, threads: int | None) -> Any:
    if (text is None) == (audio is None):
        raise UsageError("give either a text or --audio FILE")
    return load(stem, threads, "default")
