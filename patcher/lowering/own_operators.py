"""Operators that exist only between capture and emit."""

import torch
import torch.nn.functional as F
from torch import Tensor

_library = torch.library.Library("pnnx_patcher", "DEF")

# The values already fit `dtype`: only the label changes, and ncnn has nothing to do.
_library.define("relabel(Tensor x, ScalarType dtype) -> Tensor")
_library.impl("relabel", lambda x, dtype: x.to(dtype, copy=True), "CompositeExplicitAutograd")
relabel = torch.ops.pnnx_patcher.relabel.default

# The identity, written so that pnnx takes the first axis for the batch.
_library.define("mark_batch_axis(Tensor x) -> Tensor")
_library.impl("mark_batch_axis", torch.clone, "CompositeExplicitAutograd")
mark_batch_axis = torch.ops.pnnx_patcher.mark_batch_axis.default

# One layer of an LSTM, GRU or RNN, with the batch axis first in the states as well.
_library.define(
    "recurrent(Tensor x, Tensor[] state, Tensor[] weights, str kind, bool bidirectional)"
    " -> Tensor[]"
)
recurrent = torch.ops.pnnx_patcher.recurrent.default


def marked(x: Tensor) -> Tensor:
    """What a mark is emitted as: pooling over one element, which is exact and fits any shape."""
    if x.ndim == 2:
        return F.avg_pool1d(x.reshape(1, 1, -1), 1).reshape(1, -1)
    return getattr(F, f"avg_pool{x.ndim - 2}d")(x, 1)


def recurrent_module(weights: list[Tensor], kind: str, bidirectional: bool) -> torch.nn.RNNBase:
    """The `nn` module for a `recurrent` call: pnnx converts these as modules only."""
    hidden, projected = _widths(weights, kind)
    options = {"proj_size": projected} if projected != hidden else {}
    module = getattr(torch.nn, kind)(
        weights[0].shape[1],
        hidden,
        batch_first=True,
        bidirectional=bidirectional,
        device="meta",
        **options,
    )
    state = {name: x.clone() for name, x in zip(module.state_dict(), weights, strict=True)}
    module.load_state_dict(state, assign=True)
    return module.requires_grad_(False).eval()


def run_recurrent(module: torch.nn.RNNBase, x: Tensor, state: list[Tensor]) -> list[Tensor]:
    first = [part.transpose(0, 1) for part in state]
    is_lstm = isinstance(module, torch.nn.LSTM)
    y, last = module(x, tuple(first) if is_lstm else first[0]) if first else module(x)
    return [y, *(part.transpose(0, 1) for part in (last if is_lstm else [last]))]


def _widths(weights: list[Tensor], kind: str) -> tuple[int, int]:
    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    return weights[1].shape[0] // gates, weights[1].shape[1]


@torch.library.impl(_library, "recurrent", "CPU")
def _recurrent(
    x: Tensor, state: list[Tensor], weights: list[Tensor], kind: str, bidirectional: bool
) -> list[Tensor]:
    return run_recurrent(recurrent_module(weights, kind, bidirectional), x, state)


@torch.library.impl(_library, "recurrent", "Meta")
def _recurrent_shapes(
    x: Tensor, state: list[Tensor], weights: list[Tensor], kind: str, bidirectional: bool
) -> list[Tensor]:
    (batch, steps, _), directions = x.shape, 1 + bidirectional
    hidden, projected = _widths(weights, kind)
    shapes = [(batch, steps, directions * projected), (batch, directions, projected)]
    if kind == "LSTM":
        shapes.append((batch, directions, hidden))
    return [x.new_empty(shape) for shape in shapes]
