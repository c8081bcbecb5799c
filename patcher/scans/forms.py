"""The forms of the selective scan: h[t] = exp(dt[t] A) h[t-1] + x[t] B[t], y[t] = C[t] . h[t].

Axes are b (batch), G (groups), E (channels of a group), N (states), and time, which is cut into
K chunks of T steps. Each form returns y as (b, G, E, K, T), and the last state as (b, G, E, N).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from patcher.scans.linear import run_steps, states_before


@dataclass(frozen=True)
class Terms:
    x: Tensor  # (b, G, E, K, T), which is dt * u
    dt: Tensor  # like x, but with one channel for each head if A has
    A: Tensor  # (G, E, N), or (G, heads, 1) where a head has one rate
    B: Tensor  # (b, G, N, K, T)
    C: Tensor
    initial: Tensor | None  # (b, G, E, N)


def chunked(terms: Terms) -> tuple[Tensor, Tensor]:
    """Runs T steps over all chunks at once, carries the state across them, and runs them again.

    A state is (b, N, K, G, E). ncnn packs the first axis after the batch into its vectors, and time
    before channels is how Mamba holds its input. Of the layouts that were timed, it is the fastest.
    """
    batch, groups, channels, chunks, chunk = terms.x.shape

    def by_channel(values: Tensor) -> list[Tensor]:
        rows = values.reshape(batch, groups * channels, chunks * chunk).mT
        return list(rows.reshape(batch, 1, chunks, chunk * groups, channels).split(groups, 3))

    def by_state(values: Tensor) -> list[Tensor]:
        return list(values.permute(0, 2, 3, 1, 4).split(1, -1))

    rates, dts = terms.A.permute(2, 0, 1).unsqueeze(1), by_channel(terms.dt)
    decays = [(dt * rates).exp() for dt in dts]
    drives = [x * B for x, B in zip(by_channel(terms.x), by_state(terms.B), strict=True)]
    decay, ends = (sum(dts[1:], dts[0]) * rates).exp(), run_steps(decays, drives, None)[-1]
    initial = None if terms.initial is None else terms.initial.flatten(1, 2).mT.unsqueeze(2)
    starts = states_before(decay.flatten(3), ends.flatten(3), initial).reshape(ends.shape)
    states = run_steps(decays, drives, starts)
    y = [(h * C).sum(1, keepdim=True) for h, C in zip(states, by_state(terms.C), strict=True)]
    y_by_step = torch.cat(y, 3).reshape(batch, chunks * chunk, groups * channels)
    return y_by_step.mT.reshape(terms.x.shape), states[-1][:, :, -1].movedim(1, -1)


def pairwise(terms: Terms) -> tuple[Tensor, Tensor]:
    """A masked T x T matrix of decays for each chunk, channel and state. No exponent is above 0."""
    rates, dt, drives = _spread_over_states(terms)
    decays = (_between(dt) * rates[..., None]).exp() * _earlier(dt).T
    return _finish(terms, (decays * drives.unsqueeze(-2)).sum(-1), (_so_far(dt) * rates).exp())


def log_space(terms: Terms) -> tuple[Tensor, Tensor]:
    """Divides by the running decay and sums, which overflows once a chunk decays by e^-88."""
    rates, dt, drives = _spread_over_states(terms)
    # Taken from a chunk's first step, whose own decay then cannot cancel against itself.
    exponents = (dt @ _earlier(dt, after_first=True)) * rates
    own = exponents.exp() * _so_far((-exponents).exp() * drives)
    return _finish(terms, own, (_so_far(dt) * rates).exp())


def one_rate_per_head(terms: Terms) -> tuple[Tensor, Tensor]:
    """Mamba-2's case. The states share their decay, so a chunk is a few matrix products."""
    heads = terms.A.shape[1]
    x = terms.x.unflatten(2, (heads, -1)).permute(0, 1, 2, 4, 5, 3)  # (b, G, heads, K, T, P)
    B, C = (v.permute(0, 1, 3, 4, 2).unsqueeze(2) for v in (terms.B, terms.C))
    exponents = terms.dt * terms.A[..., None]
    decays = _between(exponents).exp() * _earlier(exponents).T
    so_far = _so_far(exponents).exp().unsqueeze(-1)
    ends = B.mT @ (x * decays[..., -1, :, None])
    initial = None if terms.initial is None else _by_head(terms.initial, heads)
    starts, last = _carry(so_far[..., -1:, :].flatten(1, 2), ends.flatten(1, 2), initial)
    y = (decays * (C @ B.mT)) @ x + (C @ starts.reshape(ends.shape)) * so_far
    return y.permute(0, 1, 2, 5, 3, 4).flatten(2, 3), last.reshape(*terms.x.shape[:3], -1)


def _by_head(state: Tensor, heads: int) -> Tensor:
    return state.unflatten(2, (heads, -1)).flatten(1, 2)


def _carry(decay: Tensor, ends: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The state before each chunk, from what each makes of zero, as (b, G, K, N, E)."""
    first = None if initial is None else initial.mT.flatten(2).unsqueeze(2)
    starts = states_before(decay.flatten(3), ends.flatten(3), first).reshape(ends.shape)
    return starts, (decay[:, :, -1] * starts[:, :, -1] + ends[:, :, -1]).mT


def _spread_over_states(terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
    """The rates, the steps and x B, each of which broadcasts to (b, G, K, N, E, T)."""
    dt, x = (v.transpose(2, 3).unsqueeze(3) for v in (terms.dt, terms.x))
    return terms.A.mT[:, None, :, :, None], dt, x * terms.B.transpose(2, 3).unsqueeze(4)


def _finish(terms: Terms, own: Tensor, decayed: Tensor) -> tuple[Tensor, Tensor]:
    """From the states that each chunk makes of zero, and the decay since the chunk began."""
    starts, last = _carry(decayed[..., -1], own[..., -1], terms.initial)
    states = own + decayed * starts.unsqueeze(-1)
    return (states * terms.C.transpose(2, 3).unsqueeze(4)).sum(3).transpose(2, 3), last


# Running sums are products with constant matrices, because few NPUs have CumSum.


def _earlier(steps: Tensor, after_first: bool = False) -> Tensor:
    """1 at [s, t] where step s is not after step t."""
    places = torch.arange(steps.shape[-1])
    return ((places[:, None] <= places) & (places[:, None] >= after_first)).to(steps)


def _so_far(steps: Tensor) -> Tensor:
    return steps @ _earlier(steps)


def _between(steps: Tensor) -> Tensor:
    """At [t, s], the sum from after s up to t. A difference of running sums would cancel."""
    earlier = _earlier(steps)
    inside = earlier[:, :, None] * (1 - earlier[:, None, :])
    return (steps @ inside.flatten(1)).unflatten(-1, earlier.shape)
