"""Text to ids and back, with the tokenizer that was written beside the files."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UsageError, needs_extra, summarize

Messages = Sequence[Mapping[str, Any]]


_BROKEN = "\ufffd"  # stands for bytes that are no whole character, or not yet
# What transformers' `clean_up_tokenization_spaces` removes, and the ends of a text that may be it.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
_OPEN_END = re.compile(rf"({_BROKEN}+)$")
_OPEN_END_OR_SPACE = re.compile(rf"({_BROKEN}+| [ n'vr]*)$")


class Tokenizer:
    def __init__(
        self, source: Path | bytes, chat: Mapping[str, Any], text: Mapping[str, Any] = {}
    ) -> None:
        """`text` says which further tokens are `hidden`, and whether it `cleans_up` spaces."""
        with needs_extra("generate"):
            import tokenizers
        try:
            content = source.read_bytes() if isinstance(source, Path) else source
            self._own, self._chat = tokenizers.Tokenizer.from_buffer(content), chat
        except Exception as error:  # the library has no narrower class
            raise UsageError(f"cannot read the tokenizer: {error}") from error
        self._hidden, self._cleans_up = set(text.get("hidden", ())), text.get("cleans_up")

    def prompt(
        self,
        text: str | Messages,
        use_template: bool = True,
        placeholder: str = "",
        pictures: Sequence[str] = (),
    ) -> list[int]:
        """The ids of a text or a conversation, through the chat template if there is one.

        Each of `pictures` is the text that takes the place of one `placeholder`.
        """
        if self._chat and use_template:
            messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
            return self._chat_ids(messages, placeholder, pictures)
        if not isinstance(text, str):
            raise UsageError("this model has no chat template, so its prompt must be a string")
        lacking = placeholder * len(pictures) * (placeholder not in text)
        return self._own.encode(_filled(lacking + text, placeholder, pictures)).ids

    def batch_of_one(
        self, text: str, adds_ends: bool, truncation: Any, padding: Any
    ) -> tuple[np.ndarray, ...]:
        """The ids, their mask and their types. The settings are the tokenizers library's."""
        own = self._own
        own.enable_truncation(**truncation) if truncation else own.no_truncation()
        own.enable_padding(**padding) if padding else own.no_padding()
        own.encode_special_tokens = True  # so that a text cannot spell a control token
        found = own.encode(text, add_special_tokens=adds_ends)
        return tuple(
            np.array([x], np.int64) for x in (found.ids, found.attention_mask, found.type_ids)
        )

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """The text as it comes. A character that spans several tokens comes whole."""
        held, open_end = "", _OPEN_END_OR_SPACE if self._cleans_up else _OPEN_END
        for piece in self._decoded(token for token in ids if token not in self._hidden):
            ready, held = [*open_end.split(held + piece), ""][:2]
            yield from filter(None, [self._cleaned(ready)])
        yield from filter(None, [self._cleaned(held)])

    def _cleaned(self, text: str) -> str:
        for spaced in _SPACED if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def _decoded(self, ids: Iterable[int]) -> Iterator[str]:
        """A token's text depends on the one before it, so each is decoded behind that one."""
        before, pending = list[int](), list[int]()

        def new_text() -> str:
            known, whole = self._own.decode(before), self._own.decode(before + pending)
            # A stray byte spoils the bytes before it too, which have been given out already.
            return whole[len(known) :] if whole.startswith(known) else self._own.decode(pending)

        for token in ids:
            pending.append(token)
            if (text := new_text()) and not text.endswith(_BROKEN):
                yield text
                before, pending = pending, []
        yield new_text()

    def _chat_ids(self, messages: Messages, placeholder: str, pictures: Sequence[str]) -> list[int]:
        """Only the template can make a control token. A message that spells one stays text."""
        added = self._own.get_added_tokens_decoder()
        source, mark = self._chat["template"], secrets.token_hex(16)
        specials = {x.content for x in added.values() if x.special or x.content == placeholder}
        # The model's own answers may hold the template's other tokens, such as <think>.
        every = specials | {x.content for x in added.values() if _is_marker(x.content, source)}
        typed: list[str] = []

        def masked(value: Any, controls: set[str]) -> Any:
            if isinstance(value, Mapping):
                return {key: masked(each, controls) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [masked(each, controls) for each in value]
            for control in sorted(controls, key=len)[::-1] if isinstance(value, str) else ():
                if control in value:
                    typed.append(control)
                    value = value.replace(control, f"{mark}{len(typed) - 1}{mark}")
            return value

        text = self._rendered(
            [masked(x, specials if x.get("role") == "assistant" else every) for x in messages]
        )
        text = _filled(text, placeholder, pictures)
        if not typed:
            return self._own.encode(text, add_special_tokens="adds_ends" in self._chat).ids
        return self._with_typed(text, mark, typed)

    def _with_typed(self, text: str, mark: str, typed: list[str]) -> list[int]:
        """In a copy of the tokenizer, these tokens have names that no message can spell."""
        stored = json.loads(self._own.to_str())
        for token in (x for x in stored["added_tokens"] if x["content"] in typed):
            text = text.replace(token["content"], renamed := f"{mark}<{token['id']}>")
            token["content"] = renamed
        copy = type(self._own).from_str(json.dumps(stored))
        real = {copy.token_to_id(x["content"]): x["id"] for x in stored["added_tokens"]}
        text = re.sub(rf"{mark}(\d+){mark}", lambda found: typed[int(found[1])], text)
        ids = copy.encode(text, add_special_tokens="adds_ends" in self._chat).ids
        unknown = stored["model"].get("unk_token")
        for control in (x for x in typed if self._own.token_to_id(x) in set(ids) - set(real)):
            if control != unknown:
                raise UsageError(f"a message holds {control}, which this tokenizer cannot spell")
        return [real.get(token, token) for token in ids]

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


def _filled(text: str, placeholder: str, pictures: Sequence[str]) -> str:
    if not pictures:
        return text
    first, *others = text.split(placeholder)
    if len(others) != len(pictures):
        raise UsageError(
            f"the prompt has {placeholder} {len(others)} times, for {len(pictures)} pictures"
        )
    return first + "".join(a + b for a, b in zip(pictures, others, strict=True))


def _is_marker(token: str, template: str) -> bool:
    """Some tokenizers also add plain words and runs of spaces."""
    return token.startswith(("<", "[")) and token in template
