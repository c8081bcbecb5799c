"""LSTM, GRU and RNN: as ncnn's layers where those can do it, else a step at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, same_sizes
from patcher.onnx.operators.indexing import reverse_sequence
from patcher.onnx.operators.registry import choose, reads
from patcher.onnx.values import Sizes, as_list, as_tensor, is_known

State = list[Tensor]

# With the defaults of alpha and beta, for those that take them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "sigmoid": (torch.sigmoid, ()),
    "tanh": (torch.tanh, ()),
    "relu": (torch.relu, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
}
_LIMITS = "a fixed length, unless PyTorch's layer could do the same"


@dataclass(frozen=True)
class _Kind:
    activations: list[str]
    gate_order: list[int]  # ONNX's gates, in PyTorch's order
    layer: Callable[..., Any] | None  # PyTorch's, if it computes this variant
    cell: Callable[..., State]


def _activations(names: list[str], alphas: Any, betas: Any) -> Iterator[Callable[..., Tensor]]:
    given = iter(alphas or ()), iter(betas or ())
    for name in names:
        function, defaults = choose("activation", name, _ACTIVATIONS)
        numbers = [next(*pair) for pair in zip(given, defaults, strict=False)]
        yield partial(lambda function, numbers, x: function(x, *numbers), function, numbers)


def _recur(
    kind: _Kind,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Any,
    initial: list[Tensor | None],
    *,
    direction: str,
    layout: int = 0,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
) -> tuple[Tensor, ...]:
    w, r, b = weights
    sides, width, each = w.shape[0], r.shape[-1], len(kind.activations)
    flips = choose(
        "direction", direction, {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}
    )
    names = [name.lower() for name in activations or kind.activations * 2][: sides * each]
    is_layer = is_known(w, r, b) and clip is None and names == kind.activations * sides
    if layout:
        x, initial = x.transpose(0, 1), [s if s is None else s.transpose(0, 1) for s in initial]
    state = [torch.zeros(sides, x.shape[1], width) if s is None else s for s in initial]
    biases = (torch.zeros(sides, 2 * w.shape[1]) if b is None else b).chunk(2, 1)
    lengths = None if _are_full(lengths, x.shape[0]) else as_tensor(lengths).long()
    if kind.layer and is_layer and lengths is None:
        y, state = _as_layer(kind, x, [w, r, *biases], state, direction == "reverse")
    elif not is_fixed(x.shape[0]):
        raise Unsupported("ncnn's layer lacks this variant, so its length must be fixed")
    else:
        functions = list(_activations(names, activation_alpha, activation_beta))
        runs = []
        for side, flip in enumerate(flips):
            own = functions[side * each : (side + 1) * each]
            cell = partial(kind.cell, side, r[side], biases[1][side], own, partial(_clipped, clip))
            fed = F.linear(_reversed(x, lengths) if flip else x, w[side], biases[0][side])
            y, last = _stepwise(cell, fed, [s[side] for s in state], lengths)
            runs.append((_reversed(y, lengths) if flip else y, *last))
        sequences, *lasts = zip(*runs, strict=True)
        y, state = torch.stack(sequences, 1), [torch.stack(last) for last in lasts]
    return (y.permute(2, 0, 1, 3), *(s.transpose(0, 1) for s in state)) if layout else (y, *state)


def _are_full(lengths: Any, steps: int) -> bool:
    if lengths is None:
        return True
    if isinstance(lengths, Sizes) or is_known(lengths):
        return all(same_sizes([length], [steps]) for length in as_list(lengths))
    # A dynamic length leaves only ncnn's layer, so this is assumed, and checked when the files run.
    return not is_fixed(steps) and bool((lengths == steps).all())


def _clipped(bound: float | None, x: Tensor) -> Tensor:
    return x if bound is None else x.clamp(-bound, bound)


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths, batch_axis=1, time_axis=0)


def _as_layer(
    kind: _Kind, x: Tensor, weights: list[Tensor], state: State, flip: bool
) -> tuple[Tensor, State]:
    assert kind.layer
    sides, gates = len(weights[0]), len(kind.gate_order)
    ordered = [
        part[side].unflatten(0, (gates, -1))[kind.gate_order].flatten(0, 1)
        for side in range(sides)
        for part in weights
    ]
    start = state if len(state) > 1 else state[0]
    y, *last = kind.layer(
        x.flip(0) if flip else x, start, ordered, True, 1, 0, False, sides == 2, False
    )
    return (y.flip(0) if flip else y).unflatten(2, (sides, -1)).transpose(1, 2), last


def _stepwise(
    cell: Callable[..., State], fed: Tensor, state: State, lengths: Tensor | None
) -> tuple[Tensor, State]:
    results = []
    for time, step in enumerate(fed.unbind(0)):
        new = cell(step, *state)
        if lengths is None:
            results.append(new[0])
        else:
            is_running = (lengths > time)[:, None]
            results.append(new[0] * is_running)
            new = [torch.where(is_running, *pair) for pair in zip(new, state, strict=True)]
        state = new
    return torch.stack(results), state


# The weights' shape gives the hidden size.
RECURRENT: dict[str, Any] = {"passes_on_to": _recur, "no_effect": ["hidden_size"]}


@reads("RNN", **RECURRENT, limits=_LIMITS)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Any = None,
    hidden: Tensor | None = None,
    **options: Any,
) -> Any:
    def cell(side: int, r: Tensor, b: Tensor, f: Any, clip: Any, fed: Tensor, h: Tensor) -> State:
        return [f[0](clip(fed + F.linear(h, r, b)))]

    kind = _Kind(["tanh"], [0], torch.rnn_tanh, cell)
    return _recur(kind, x, (w, r, b), lengths, [hidden], **options)


@reads("GRU", **RECURRENT, limits=_LIMITS)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Any = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int,
    **options: Any,
) -> Any:
    def cell(side: int, r: Tensor, b: Tensor, f: Any, clip: Any, fed: Tensor, h: Tensor) -> State:
        n = 2 * r.shape[1]
        update, reset = f[0](clip(fed[:, :n] + F.linear(h, r[:n], b[:n]))).chunk(2, 1)
        if linear_before_reset:
            recalled = reset * F.linear(h, r[n:], b[n:])
        else:
            recalled = F.linear(reset * h, r[n:], b[n:])
        return [torch.lerp(f[1](clip(fed[:, n:] + recalled)), h, update)]

    kind = _Kind(["sigmoid", "tanh"], [1, 0, 2], torch.gru if linear_before_reset else None, cell)
    return _recur(kind, x, (w, r, b), lengths, [hidden], **options)


@reads("LSTM", **RECURRENT, limits=_LIMITS)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Any = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    if peepholes is not None and is_known(peepholes) and not peepholes.any():
        peepholes = None

    def cell(
        side: int, r: Tensor, b: Tensor, f: Any, clip: Any, fed: Tensor, h: Tensor, c: Tensor
    ) -> State:
        gates = (fed + F.linear(h, r, b)).chunk(4, 1)

        def gate(index: int, c: Tensor) -> Tensor:
            peeped = 0 if peepholes is None else peepholes[side].chunk(3)[index] * c
            return f[0](clip(gates[index] + peeped))

        written = gate(0, c)
        c = (1 - written if input_forget else gate(2, c)) * c + written * f[1](clip(gates[3]))
        return [gate(1, c) * f[2](c), c]

    layer = torch.lstm if peepholes is None and not input_forget else None
    kind = _Kind(["sigmoid", "tanh", "tanh"], [0, 2, 3, 1], layer, cell)
    return _recur(kind, x, (w, r, b), lengths, [hidden, memory], **options)
