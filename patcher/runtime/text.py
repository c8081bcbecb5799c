"""Text to ids and back, with the tokenizer that was written beside the files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from patcher.errors import UsageError, needs_extra, summarize

Messages = Sequence[Mapping[str, str]]


class Tokenizer:
    def __init__(self, path: Path, chat: Mapping[str, Any]) -> None:
        with needs_extra("generate"):
            import tokenizers
        try:
            self._own, self._chat = tokenizers.Tokenizer.from_file(str(path)), chat
        except Exception as error:  # the library has no narrower class
            raise UsageError(f"cannot read {path}: {error}") from error

    def prompt(self, text: str | Messages, use_template: bool = True) -> list[int]:
        """The ids of a text or a conversation, through the chat template if there is one."""
        if self._chat and use_template:
            messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
            return self._own.encode(self._rendered(messages), add_special_tokens=False).ids
        if not isinstance(text, str):
            raise UsageError("this model has no chat template, so its prompt must be a string")
        return self._own.encode(text).ids

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """The text as it comes. A character that spans several tokens comes whole."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return filter(None, (stream.step(self._own, token) for token in ids))

    def _rendered(self, messages: Messages) -> str:
        with needs_extra("generate"):
            from jinja2 import TemplateError
            from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> None:
            raise TemplateError(message)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        jinja.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False, **options}
        )
        # transformers' own tag marks the answers for training, and prints them as they are.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", self._chat["template"])
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        try:
            template = jinja.from_string(source)
            return template.render(
                messages=messages, add_generation_prompt=True, **self._chat["tokens"]
            )
        except TemplateError as error:
            raise UsageError(f"the chat template refuses this: {summarize(error)}") from error
