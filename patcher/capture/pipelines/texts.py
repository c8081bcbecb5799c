"""Texts that a pipeline hands, as they are, to one of transformers' fast tokenizers."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import Node

from patcher.capture.pipelines.recorder import PipelineRecorder
from patcher.graph.host_calls import HostCall
from patcher.graph.types import TensorType

_KEYS = "input_ids", "attention_mask", "token_type_ids"
_READS = [f"__{x}__" for x in ("contains", "eq", "getitem", "hash", "iter", "len", "ne")]
_MAY_READ = "transformers.tokenization", "patcher."


class Text(str):
    """An argument, with the input of the graph that stands for it."""

    node: Node
    is_tokenized = is_read = False

    def __bool__(self) -> bool:
        """It is no read, because the proof has an empty text."""
        return str.__len__(self) > 0


def _noting(name: str) -> Callable[..., Any]:
    def method(text: Text, *args: Any, **kwargs: Any) -> Any:
        text.is_read |= not sys._getframe(1).f_globals["__name__"].startswith(_MAY_READ)
        return getattr(str, name)(text, *args, **kwargs)

    return method


for _name in (*_READS, *(name for name in vars(str) if name[0] != "_" and name != "maketrans")):
    setattr(Text, _name, _noting(_name))


@contextmanager
def recording_tokenizers(recorder: PipelineRecorder, assets: dict[str, str]) -> Iterator[None]:
    """`assets` gains the name of each tokenizer that is used, by its JSON."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedTokenizerBase as Base

    def call(tokenizer: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = stock(tokenizer, text, *args, **kwargs)
        text = text[0] if isinstance(text, list | tuple) and len(text) == 1 else text
        own, ids = getattr(tokenizer, "backend_tokenizer", None), result.get(_KEYS[0])
        is_alone = not args and kwargs.get("text_pair") is None
        if not (isinstance(text, Text) and is_alone and own and isinstance(ids, Tensor)):
            return result
        stored = json.dumps(json.loads(own.to_str()) | {"truncation": None, "padding": None})
        name = assets.setdefault(stored, f"tokenizer{len(assets) + 1 if assets else ''}")
        settings = kwargs.get("add_special_tokens", True), own.truncation, own.padding
        is_padded = own.padding and own.padding["length"] and own.truncation
        length = ids.shape[1] if is_padded else recorder.new_count(ids.shape[1], "a text's length")
        example = [result.get(key, torch.zeros_like(ids)) for key in _KEYS]
        types = [TensorType((1, length), torch.int64)] * len(_KEYS)
        tokenize = HostCall("tokenize", (name, json.dumps(settings)), example)
        made = recorder.made_by_host(tokenize, [text.node], types)
        if not is_padded:
            recorder.define([length], "size", made[0], 1)
        result.update({key: x for key, x in zip(_KEYS, made, strict=True) if key in result})
        text.is_tokenized = True
        return result

    stock = Base.__call__
    with patch.object(Base, "__call__", call):
        yield
