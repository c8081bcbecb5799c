"""The commands `generate` and `chat`, which need no torch."""

import io
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from patcher.cli.output import Output
from patcher.errors import UsageError
from patcher.runtime.generation import Generator
from patcher.runtime.loader import load

_MOST_TOKENS = 400  # unless the option says otherwise
_ATTACH = "/image"


def opened(stem: str, threads: int | None) -> Generator:
    if not isinstance(model := load(stem, threads, "default"), Generator):
        raise UsageError("these files do not generate; convert the model with --task generate")
    return model


def settings_from(options: dict[str, Any]) -> dict[str, Any]:
    if options.keys() & {"temperature", "top_k", "top_p"}:
        options = options | {"do_sample": options.get("temperature") != 0}
    return {"max_new_tokens": _MOST_TOKENS, **options}


def generate_text(
    model: Generator, ids: Iterable[int], most: int | None, shown: Output, start: float
) -> None:
    """`most` is the limit on the new tokens of the whole text, if it has one."""
    times, pieces = [start], []

    def timed(tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.pieces(timed(ids)):
        pieces.append(piece)
        shown.stream(piece)
    shown.stream("\n")
    count, total = len(times) - 1, time.perf_counter() - start
    first = times[1] - start if count else total
    is_steady = count > 1 and times[-1] - times[1] > total / 100  # beams give all tokens at once
    speed = (count - 1) / (times[-1] - times[1]) if is_steady else count / total
    result = {"text": "".join(pieces), "tokens": count, "tokens_per_second": speed}
    summary = f"{count} tokens, the first after {first:.2f} s; {speed:.1f} tokens a second"
    if model.was_cut:
        is_full = most is not None and count < most
        cause = "the model's context is full" if is_full else "--max-new-tokens allows more"
        summary = f"The text was cut before its end: {cause}. {summary}"
    shown.add_result({**result, "was_cut": model.was_cut}, summary)


def list_segments(model: Generator, path: Path, options: dict[str, Any], shown: Output) -> None:
    segments = []
    for each in model.segments(path, **options):
        segments.append(each)
        shown.stream(f"[{each.start:8.2f} {each.end:8.2f}] {each.text.strip()}\n")
    result = {"text": "".join(x.text for x in segments), "segments": [*map(asdict, segments)]}
    summary = "Some text was cut before its end: --max-new-tokens allows more. " * model.was_cut
    shown.add_result({**result, "was_cut": model.was_cut}, f"{summary}{len(segments)} segments")


def converse(
    model: Generator,
    system: str | None,
    images: Sequence[Path],
    options: dict[str, Any],
    shown: Output,
) -> None:
    """Each line is a turn. One that fails or is interrupted is dropped, and the rest go on."""
    chat, waiting = model.chat(system, **options), [*images]
    for line in _typed_lines():
        try:
            if line.split()[0] == _ATTACH:
                waiting += [_path_in(line.removeprefix(_ATTACH))]
                continue
            pictures, waiting = waiting, []
            for piece in chat.send(line, pictures):
                shown.stream(piece)
            shown.stream("\n")
            if chat.was_cut:
                shown.remark("The reply was cut before its end: --max-new-tokens allows more.")
        except UsageError as error:
            shown.remark(f"error: {error}")
        except KeyboardInterrupt:
            shown.stream("\n")
            shown.remark("This turn was interrupted, and is dropped.")


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    while True:
        try:
            yield from filter(None, [input("> " if sys.stdin.isatty() else "").strip()])
        except EOFError:
            return


def _path_in(text: str) -> Path:
    """A terminal quotes the path of a file that is dropped on it."""
    if (path := Path(text.strip()).expanduser()).exists():
        return path
    try:
        return Path(" ".join(shlex.split(text))).expanduser()
    except ValueError:
        return path
