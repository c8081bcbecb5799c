"""transformers' state-space scans where they go on from a cache, a few tokens in each call.

One graph reads both a prompt's chunks and single tokens, so these forms pad nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import module_patch

_ROUNDS = 3  # so a call takes 8 tokens; each further round would slow every single token


def is_streamed(length: Any, state: Tensor | None) -> bool:
    return state is not None and isinstance(length, torch.SymInt)


@module_patch(
    *(
        f"transformers.models.{name}.modeling_{name}:mamba_scan_forward"
        for name in ("falcon_mamba", "jamba", "mamba")
    ),
    why="given several tokens, it starts from zeros and not from its cache",
    versions=">=5.27",
)
def streamed_mamba_scan(
    module: Any, x: Tensor, steps: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Any:
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx, state_idx=0)
    if state is None or not is_streamed(length := x.shape[-1], state) or length > 2**_ROUNDS:
        return NotImplemented
    bias = 0 if module.dt_proj.bias is None else module.dt_proj.bias
    dt, rates = F.softplus(steps[0].T + bias)[:, None], -module.A_log.exp().T
    a, b = (dt * rates).exp().flatten(1), (dt * x[0].T[:, None] * B[0, ..., None]).flatten(1)
    places = torch.arange(length).float()
    gaps = places[:, None] - places
    b = b + a * (1 - places[:, None]).relu() * state[0].T.reshape(1, -1)
    for number in range(_ROUNDS):  # each doubles the steps that a state has seen
        shift = (1 - (gaps - 2**number).abs()).relu()
        a, b = a * (shift @ a), a * (shift @ b) + b
    states = b.reshape(length, *rates.shape)
    cache.update_recurrent_state(states[-1].T[None], module.layer_idx)
    y = (states * C[0, ..., None]).sum(1).T[None]
    return (y + x * module.D[:, None]) * F.silu(gate)


def streamed_mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of one text. The first axis is time, and the second the heads or their groups."""
    B, C = (v.transpose(0, 1).repeat_interleave(len(A) // v.shape[1], 0) for v in (B, C))
    x, so_far = (x * dt[..., None]).transpose(0, 1), (dt * A).T.cumsum(1)[..., None]
    places = torch.arange(x.shape[1]).float()
    decays = (so_far - so_far.mT).clamp(max=0).exp() * (places[:, None] - places + 1).clamp(0, 1)
    y = (decays * (C @ B.mT)) @ x + (C @ state.mT) * so_far.exp()
    last = state * so_far[:, -1:].exp() + (x * decays[:, -1:].mT).mT @ B
    return y.transpose(0, 1), last
