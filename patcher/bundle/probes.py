"""Awkward texts with their ids. The C++ runtime refuses a tokenizer that gives other ones."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from patcher.errors import UsageError
from patcher.runtime.chat import as_parts
from patcher.runtime.manifest import Manifest
from patcher.runtime.tokenizer import Tokenizer

TEXTS = (
    "A sample, with 2 commas",
    " It 's odd , is n't it ?  Two  spaces,\ta tab\nand 1,234.5 lines.\n",
    "Größe, naïve, 東京 and \N{GRINNING FACE}",
    "def f(x):\r\n    return x**2  # I'LL do 1234567\n\n\n",
    "Привет, مرحبا, नमस्ते, 한국어, cafe\N{COMBINING ACUTE ACCENT}\N{NO-BREAK SPACE}\N{EM DASH}",
)
CONVERSATION = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant", "user"), TEXTS, strict=False)
]


def probes_of(manifest: Manifest) -> dict[str, list[dict[str, Any]]] | None:
    """`manifest` names its files by their whole paths."""
    described = manifest.generation or {}
    chat = described.get("chat", {})

    def probes(tokenizer: Tokenizer) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = [
            {"text": text, "ids": tokenizer.prompt(text, use_template=False)} for text in TEXTS
        ]
        for each in found if described else ():
            each["decoded"] = "".join(tokenizer.pieces(each["ids"]))
        if chat and "strftime_now" not in chat["template"]:  # whose ids change from day to day
            for messages in CONVERSATION, [{"role": "system", "content": TEXTS[0]}, *CONVERSATION]:
                with suppress(UsageError):  # not every template takes a system message
                    ids = tokenizer.prompt(
                        [*map(as_parts, messages)] if "parts" in chat else messages
                    )
                    found.append({"messages": messages, "ids": ids})
        return found

    return {
        name: probes(Tokenizer(Path(path), chat, described.get("text", {})))
        for name, path in manifest.assets.items()
        if name.startswith("tokenizer")
    } or None
