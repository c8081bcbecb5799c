"""The functions that are exported: one call of the decoder, and the encoder."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.runtime.manifest import (
    ATTACHED,
    CACHE,
    ENCODED,
    IS_ATTACHED,
    LENGTH,
    MARKS,
    POSITIONS,
    STATE,
    Ports,
)
from patcher.tasks.generate.attaching import Attaching
from patcher.tasks.generate.cache import CacheForm, Tensors

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
DECODER, ENCODER = "decoder", "encoder"
HIDDEN, NEXT = "encoder_hidden_states", "next."


class Decoder(nn.Module):
    """Gives the logits of the last position, and the cache for the next call."""

    def __init__(self, model: Any, ids: Tensor, source: Tensors) -> None:
        """`source` is what the encoder takes, if there is one."""
        super().__init__()
        self.model, self._is_seq2seq = model, bool(source)
        self.takes_positions = not source and _takes(model, "position_ids")
        self.form: CacheForm | None = None
        self.attaching: Attaching | None = None
        self.windows: dict[str, int] = {}  # of the caches that lose their earliest tokens
        self.reads_chunks = True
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
        return bool(self.form and self.form.state and not self.reads_chunks)

    def arguments(self, ids: Tensor, earlier: int, tensors: Tensors) -> Tensors:
        """For a text with nothing attached."""
        arguments, attaching = {"input_ids": ids}, self.attaching
        if self.takes_positions:
            positions = torch.arange(earlier, earlier + ids.shape[1])
            arguments["position_ids"] = positions.repeat(len(attaching.axes) if attaching else 1, 1)
        if self.form and self.form.growing:  # first, so that the graph reads the lengths off them
            arguments["seen"] = torch.zeros(1, earlier + 1)
            for path, window in self.windows.items():
                arguments[_seen_in(window)] = torch.zeros(1, tensors[path].shape[-2])
        if attaching:
            arguments[ATTACHED] = torch.zeros(*ids.shape, attaching.row_width)
            flags = [IS_ATTACHED, MARKS] if attaching.marks else [IS_ATTACHED]
            arguments |= {name: torch.zeros(ids.shape) for name in flags}
        return arguments | tensors

    def with_roles(self, ports: Ports) -> Ports:
        roles = {"position_ids": POSITIONS, "seen": LENGTH, HIDDEN: ENCODED}
        roles |= {name: name for name in (ATTACHED, IS_ATTACHED, MARKS)}
        windows = {_seen_in(window): window for window in self.windows.values()}
        roles, windows = roles | dict.fromkeys(windows, LENGTH), windows | self.windows
        if form := self.form:
            roles |= dict.fromkeys(form.growing, CACHE) | dict.fromkeys(form.encoded, ENCODED)
            roles |= dict.fromkeys(form.state, STATE)

        def about(name: str) -> str | None:
            return {CACHE: NEXT + name, STATE: NEXT + name, ENCODED: name}.get(roles[name])

        inputs = [
            replace(x, role=roles[x.name], about=about(x.name), window=windows.get(x.name))
            if x.name in roles
            else x
            for x in ports.inputs
        ]
        carried = {blob.about: blob.role for blob in inputs if blob.role in (CACHE, STATE)}
        outputs = [replace(blob, role=carried.get(blob.name, blob.role)) for blob in ports.outputs]
        return replace(ports, inputs=inputs, outputs=outputs)

    def call_model(self, ids: Tensor, **options: Any) -> Any:
        name = "decoder_input_ids" if self._is_seq2seq else "input_ids"
        return self.model(**{name: ids}, **options, return_dict=True)

    def forward(self, input_ids: Tensor, **given: Tensor) -> Tensors:
        """`seen` has a slot for each earlier token and a spare one. Only its length is read."""
        count = input_ids.shape[1]
        if self.form and self.form.state and is_fixed(count) and count > 1:
            return self._token_by_token(input_ids, given)
        options: dict[str, Any] = {"use_cache": bool(self.form)}
        if self.takes_positions:
            positions = given["position_ids"]
            options["position_ids"] = positions[:, None] if len(positions) > 1 else positions
        if self.attaching and self.attaching.marks:
            earlier = given.get("seen", torch.zeros(1, 1))
            options[self.attaching.marks] = torch.cat([earlier, given[MARKS]], 1)[:, 1:].long()
        if self._is_seq2seq:
            options["encoder_outputs"] = _as_encoder_output(given[HIDDEN])
        if self.form:
            slots = given["seen"].shape[1] if self.form.growing else 1
            for path in self.form.growing:
                _tie_lengths([given[path]], given[_seen_in(self.windows.get(path))].shape[1])
            if self._is_seq2seq:
                _tie_lengths([given[path] for path in self.form.encoded], given[HIDDEN].shape[1])
            tensors = {path: x for path, x in given.items() if path.startswith("cache")}
            options[self.keyword] = self.form.filled(tensors, slots - 1)
        with _last_position_only(self.model), ExitStack() as hooks:
            if attaching := self.attaching:
                hooks.enter_context(
                    attaching.applied(self.model, given[ATTACHED], given[IS_ATTACHED])
                )
            result = self.call_model(input_ids, **options)
        carried = self.form.contents(result[self.keyword]) if self.form else {}
        return {"logits": result.logits[:, -1], **{NEXT + path: x for path, x in carried.items()}}

    def _token_by_token(self, ids: Tensor, given: Tensors) -> Tensors:
        """The reference for a chunk. Given several tokens, some layers forget their state."""
        by_token = given.keys() & {"position_ids", ATTACHED, IS_ATTACHED, MARKS}
        for place, token in enumerate(ids.split(1, 1)):
            own = {name: given[name][:, place : place + 1] for name in by_token}
            given = given | next_cache(outputs := self.forward(token, **given | own))
            given |= {
                x: torch.zeros(1, given[x].shape[1] + 1) for x in given if x.startswith("seen")
            }
        return outputs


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


def _seen_in(window: int | None) -> str:
    return f"seen_in_{window}" if window else "seen"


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
