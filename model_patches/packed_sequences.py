"""Packed sequences stay padded, and the recurrent layers skip the padding."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import Unsupported, module_patch

_WHY = "the size of a packed sequence follows the lengths"
_SATURATES = 1e3  # a gate
_CELLS = {
    "LSTM": torch.lstm, "GRU": torch.gru, "RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu,
}  # fmt: skip


@dataclass(frozen=True)
class _Unpacked:
    steps: Tensor  # [batch, time, ...]
    lengths: Tensor

    def __getattr__(self, name: str) -> Any:
        if name in torch.nn.utils.rnn.PackedSequence._fields:
            raise Unsupported(f"a packed sequence has no {name} in ncnn; unpack it first")
        raise AttributeError(name)

    @property
    def is_padding(self) -> Tensor:
        is_late = torch.arange(self.steps.shape[1]) >= self.lengths[:, None]
        return is_late.reshape(*is_late.shape, *[1] * (self.steps.ndim - 2))

    def at(self, times: Tensor) -> Tensor:
        return self.steps.gather(1, times[..., None].expand(-1, -1, self.steps.shape[2]))

    def flipped(self) -> "_Unpacked":
        times = self.lengths[:, None] - 1 - torch.arange(self.steps.shape[1])
        return _Unpacked(self.at(times.clamp(min=0)), self.lengths)


@module_patch("torch.nn.utils.rnn:pack_padded_sequence", why=_WHY)
def pack_sequences(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Any:
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    return _Unpacked(input if batch_first else input.transpose(0, 1), lengths.long())


@module_patch("torch.nn.utils.rnn:pad_packed_sequence", why=_WHY)
def unpack_sequences(
    sequence: Any, batch_first: bool = False, padding_value: float = 0, total_length: Any = None
) -> Any:
    if not isinstance(sequence, _Unpacked):
        return NotImplemented
    steps = sequence.steps.masked_fill(sequence.is_padding, padding_value)
    if total_length is None:
        steps = steps[:, torch.arange(steps.shape[1]) < sequence.lengths.max()]
    else:
        extra = [0, 0] * (steps.ndim - 2) + [0, total_length - steps.shape[1]]
        steps = F.pad(steps, extra, value=padding_value)
    return steps if batch_first else steps.transpose(0, 1), sequence.lengths


def _one_way(
    rnn: Any, sequence: _Unpacked, state: list[Tensor], weights: list[Tensor]
) -> tuple[_Unpacked, list[Tensor]]:
    x, start = sequence.steps.masked_fill(sequence.is_padding, 0), state[0]
    if rnn.mode == "LSTM":  # on the padding, one more input closes the cell, so it ends as it was
        gates = torch.tensor([-_SATURATES, _SATURATES, 0, 0]).repeat_interleave(rnn.hidden_size)
        weights = [torch.cat([weights[0], gates[:, None]], 1), *weights[1:]]
        x, start = torch.cat([x, sequence.is_padding.to(x.dtype)], -1), state  # type: ignore[assignment]
    cell: Any = _CELLS[rnn.mode]
    steps, _, *ends = cell(x, start, weights, rnn.bias, 1, 0.0, False, False, True)
    result = _Unpacked(steps, sequence.lengths)
    return result, [result.at(sequence.lengths[:, None] - 1).transpose(0, 1), *ends]


@module_patch(
    *(f"torch.nn.modules.rnn:{kind}.forward" for kind in ("LSTM", "GRU", "RNN")), why=_WHY
)
def padded_recurrence(rnn: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, _Unpacked):
        return NotImplemented
    directions, is_lstm = 1 + rnn.bidirectional, rnn.mode == "LSTM"
    widths = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + is_lstm]
    zeros = [torch.zeros(rnn.num_layers * directions, input.steps.shape[0], n) for n in widths]
    states, ends = zeros if hx is None else hx if is_lstm else [hx], []
    for first in range(0, len(rnn.all_weights), directions):
        parts = []
        for n in range(first, first + directions):
            source = input if n == first else input.flipped()
            result, end = _one_way(rnn, source, [s[n : n + 1] for s in states], rnn.all_weights[n])
            parts.append((result if n == first else result.flipped()).steps)
            ends.append(end)
        input = _Unpacked(torch.cat(parts, -1), input.lengths)
    last = tuple(torch.cat(each) for each in zip(*ends, strict=True))
    return input, last if is_lstm else last[0]
