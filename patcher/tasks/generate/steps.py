"""The functions that are exported: one call of the decoder, and the encoder."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from patcher.errors import Unsupported
from patcher.tasks.generate.cache import CacheForm, Tensors

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
HIDDEN, NEXT = "encoder_hidden_states", "next."


class Decoder(nn.Module):
    """Gives the logits of the last position, and the cache for the next call."""

    def __init__(self, model: Any, ids: Tensor, source: Tensors) -> None:
        """`source` is what the encoder takes, if there is one."""
        super().__init__()
        self.model, self._is_seq2seq = model, bool(source)
        self.takes_positions = not source and _takes(model, "position_ids")
        self.form: CacheForm | None = None
        self.why_no_cache = ""
        try:
            self.form = self._find_cache(ids, source)
        except Unsupported as reason:
            self.why_no_cache = str(reason)

    def _find_cache(self, ids: Tensor, source: Tensors) -> CacheForm:
        first = self.call_model(ids[:, :-1], **source, use_cache=True)
        self.keyword = next((key for key in _CACHE_KEYWORDS if first.get(key) is not None), "")
        if not self.keyword:
            raise Unsupported("the model returns none")
        early = copy.deepcopy(first[self.keyword])
        options = {self.keyword: first[self.keyword], **source}
        return CacheForm(
            early, self.call_model(ids[:, -1:], **options, use_cache=True)[self.keyword]
        )

    @property
    def reads_one_token(self) -> bool:
        """Recurrent layers take another path for one token, and the steps must have that one."""
        return bool(self.form and self.form.state)

    def arguments(self, ids: Tensor, earlier: int, tensors: Tensors) -> Tensors:
        arguments = {"input_ids": ids}
        if self.takes_positions:
            arguments["position_ids"] = torch.arange(earlier, earlier + ids.shape[1])[None]
        if self.form and self.form.growing:  # first, so that the graph reads the length off it
            arguments["seen"] = torch.zeros(1, earlier + 1)
        return arguments | tensors

    def call_model(self, ids: Tensor, **options: Any) -> Any:
        name = "decoder_input_ids" if self._is_seq2seq else "input_ids"
        return self.model(**{name: ids}, **options, return_dict=True)

    def forward(self, input_ids: Tensor, **given: Tensor) -> Tensors:
        """`seen` has a slot for each earlier token and a spare one. Only its length is read."""
        options: dict[str, Any] = {"use_cache": bool(self.form)}
        if self.takes_positions:
            options["position_ids"] = given["position_ids"]
        if self._is_seq2seq:
            options["encoder_outputs"] = _as_encoder_output(given[HIDDEN])
        if self.form:
            slots = given["seen"].shape[1] if self.form.growing else 1
            _tie_lengths([given[path] for path in self.form.growing], slots)
            if self._is_seq2seq:
                _tie_lengths([given[path] for path in self.form.encoded], given[HIDDEN].shape[1])
            tensors = {path: x for path, x in given.items() if path.startswith("cache")}
            options[self.keyword] = self.form.filled(tensors, slots - 1)
        with _last_position_only(self.model):
            result = self.call_model(input_ids, **options)
        carried = self.form.contents(result[self.keyword]) if self.form else {}
        return {"logits": result.logits[:, -1], **{NEXT + path: x for path, x in carried.items()}}


class Encoder(nn.Module):
    """Gives the keys and values that each layer of the decoder attends to."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.model, self._decoder = decoder.model, [decoder]  # in a list, to be no submodule

    def forward(self, **source: Tensor) -> Tensors:
        (decoder,), hidden = self._decoder, self.model.get_encoder()(**source)[0]
        if not decoder.form:
            return {HIDDEN: hidden}
        # All that the decoder computes besides is dropped from the graph, since nothing reads it.
        token, encoded = torch.zeros(1, 1, dtype=torch.long), _as_encoder_output(hidden)
        made = decoder.call_model(token, encoder_outputs=encoded, use_cache=True)[decoder.keyword]
        return {HIDDEN: hidden, **decoder.form.cross_attention_in(made)}


def next_cache(outputs: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(NEXT): x for name, x in outputs.items() if name.startswith(NEXT)}


def _takes(model: nn.Module, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def _as_encoder_output(hidden: Tensor) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=hidden)


def _tie_lengths(tensors: list[Tensor], length: int) -> None:
    """Capture takes the answer for granted, which makes all these sizes one."""
    if not all(x.shape[-2] == length for x in tensors):
        raise ValueError("the layers of the cache must be equally long")


@contextmanager
def _last_position_only(model: Any) -> Iterator[None]:
    def cut(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0][:, -1:], *inputs[1:]) if inputs[0].ndim == 3 else inputs

    with ExitStack() as hooks:
        if isinstance(head := model.get_output_embeddings(), nn.Module):
            hooks.enter_context(head.register_forward_pre_hook(cut))
        yield
