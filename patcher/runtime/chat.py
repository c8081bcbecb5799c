"""A conversation, whose cache lasts from one turn to the next."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from os import PathLike
from typing import TYPE_CHECKING, Any

from .caches import Cache
from .errors import UsageError
from .prompts import Attachment, Prompt
from .texts import Chosen

if TYPE_CHECKING:
    from .generation import Generator

Shown = tuple[list[Attachment], str]  # a picture's features, and the text that stands for it

_PICTURES = "pictures"  # in a message


class Chat:
    """`messages` is the history. A turn joins it only once its reply is whole."""

    def __init__(self, generator: "Generator", system: str | None, options: dict[str, Any]) -> None:
        self._generator, self._options = generator, options
        self.messages: list[dict[str, Any]] = []
        self.messages += [] if system is None else [{"role": "system", "content": system}]
        self._last: Chosen | None = None
        self.was_cut = False  # whether the last reply met its length before its end token
        self.tokens_read = 0  # of the last turn's prompt, which is all that the cache lacked

    def send(self, text: str, images: Sequence[Any] = (), **options: Any) -> Iterator[str]:
        """The reply, piece by piece. Each picture is a path, a Pillow image or an array."""
        if not isinstance(text, str):
            raise UsageError(f"a message must be a string, not {type(text).__name__}")
        generator, message = self._generator, dict[str, Any](role="user", content=text)
        is_one = isinstance(images, str | PathLike) or hasattr(images, "size")
        if pictures := [*map(generator.shown, [images] if is_one else images)]:
            message[_PICTURES] = pictures
        prompt = generator.prompt_of([*self.messages, message])
        cache = self._longest_cache_for(prompt)
        self._last = reply = generator.reply_to(prompt, cache, self._options | options)
        self.tokens_read = len(prompt.ids) - reply.cache.length
        return self._pieces(message, reply)

    def _longest_cache_for(self, prompt: Prompt) -> Cache | None:
        """The prompt's last token is always read, for its logits."""
        keys, caches = self._last.ways_back() if self._last else ([], [])
        pairs = zip(keys, prompt.keys[:-1], strict=False)
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
        return next(filter(None, (cache.cut_to(shared) for cache in reversed(caches))), None)

    def _pieces(self, message: dict[str, Any], reply: Chosen) -> Iterator[str]:
        pieces = []
        for piece in self._generator.tokenizer.pieces(self._tokens(reply)):
            pieces.append(piece)
            yield piece
        self._require_latest(reply)
        if reply.is_full:
            raise self._generator.full_context()
        self.was_cut = not reply.has_ended
        self.messages += [message, {"role": "assistant", "content": "".join(pieces)}]

    def _tokens(self, reply: Chosen) -> Iterator[int]:
        self._require_latest(reply)
        for token in self._generator.tokens_of(reply, None):
            yield token
            self._require_latest(reply)

    def _require_latest(self, reply: Chosen) -> None:
        """A later turn has written over its cache."""
        if reply is not self._last:
            raise UsageError("this reply was dropped when the next message was sent")


def pictures_in(messages: Sequence[Any]) -> list[Shown]:
    return [picture for message in messages for picture in message.get(_PICTURES, ())]


def as_parts(message: Any) -> dict[str, Any]:
    """As a processor's chat template takes it."""
    if not isinstance(message["content"], str):
        return message
    pictures = [{"type": "image"} for _ in message.get(_PICTURES, ())]
    parts = [*pictures, {"type": "text", "text": message["content"]}]
    return {key: x for key, x in message.items() if key != _PICTURES} | {"content": parts}
