"""LSTM, GRU and RNN, a layer at a time, so that emit can make modules of them again."""

from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, is_one
from patcher.lowering.operands import is_constant
from patcher.lowering.own_operators import recurrent
from patcher.lowering.rules import alias
from patcher.lowering.simplify import unexpanded
from patcher.lowering.special_values import at_runtime

aten = torch.ops.aten


def _layer(x: Tensor, state: list[Tensor], *options: Any) -> list[Tensor]:
    y, *ends = recurrent(x, state, *options)
    if is_one(x.shape[0]):
        return [y, *ends]
    # pnnx loses the batch axis of a final state. The hidden one is also in the sequence.
    forward, *backward = y.chunk(ends[0].shape[1], -1)
    ends[0] = torch.stack([forward[:, -1], *(part[:, 0] for part in backward)], 1)
    if len(ends) == 2 and is_fixed(x.shape[0]):  # the cell, if used, takes a layer for each item
        items = zip(x.split(1), *(part.split(1) for part in state), strict=True)
        ends[1] = torch.cat([recurrent(item, own, *options)[2] for item, *own in items])
    return [y, *ends]


def _layers(kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    if training and dropout:
        raise Unsupported("it is in training mode")
    if not is_constant(weights):
        return NotImplemented  # PyTorch's decomposition unrolls it
    directions = 1 + bidirectional
    per_direction = len(weights) // (layers * directions)
    groups = [weights[i : i + per_direction] for i in range(0, len(weights), per_direction)]
    if not has_biases:
        groups = [[*g[:2], *[g[0].new_zeros(len(g[0]))] * 2, *g[2:]] for g in groups]
    starts_at_zero = all(is_constant(s) and not s.any() for s in map(unexpanded, state))
    x = x if batch_first else x.transpose(0, 1)
    last = []
    for first in range(0, layers * directions, directions):
        own = [s[first : first + directions].transpose(0, 1) for s in state if not starts_at_zero]
        own_weights = [w for group in groups[first : first + directions] for w in group]
        x, *ends = _layer(x, [at_runtime(s, x) for s in own], own_weights, kind, bidirectional)
        last.append(ends)
    ends = [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*last, strict=True)]
    return x if batch_first else x.transpose(0, 1), *ends


@alias(aten.lstm.input)
def lstm(x: Tensor, state: list[Tensor], *args: Any) -> Any:
    return _layers("LSTM", x, state, *args)


@alias(aten.gru.input)
def gru(x: Tensor, state: Tensor, *args: Any) -> Any:
    return _layers("GRU", x, [state], *args)


@alias(aten.rnn_tanh.input)
def rnn(x: Tensor, state: Tensor, *args: Any) -> Any:
    return _layers("RNN", x, [state], *args)
