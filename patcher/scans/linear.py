"""The recurrence h[t] = a[t] * h[t-1] + b[t], along the last axis but one.

`a` may broadcast along any axis. An initial state has one step, and None stands for zeros.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed, is_one

TIME = -2
MOST_STEPS = 16  # pnnx's time grows with the square of the layers, so longer runs gain a level
_LEAST_ROUNDS = 8


def chunk_for(length: int) -> int:
    """About the square root, and a divisor where one is near, which saves padding."""
    if not is_fixed(length):
        return MOST_STEPS
    root = min(math.ceil(math.sqrt(length)), MOST_STEPS)
    near = range(min(root + 2, MOST_STEPS, length), root * 3 // 4, -1)
    return min((t for t in near if length % t == 0), key=lambda t: abs(t - root), default=root)


def run_steps(a: list[Tensor], b: list[Tensor], state: Tensor | None) -> list[Tensor]:
    states = []
    for decay, term in zip(a, b, strict=True):
        state = term if state is None else decay * state + term
        states.append(state)
    return states


def linear_scan(a: Tensor, b: Tensor, initial: Tensor | None) -> Tensor:
    """Every state. The steps of all chunks run at once: from zero, and from their true starts."""
    length = b.shape[TIME]
    if not is_fixed(length):
        return _by_doubling(a, b, initial)
    if length <= MOST_STEPS:
        return torch.cat(run_steps(_steps(a, length), _steps(b, length), initial), TIME)
    chunk = chunk_for(length)
    decays, terms = _chunk_steps(a, chunk), _chunk_steps(b, chunk)
    ends = run_steps(decays, terms, None)[-1]
    starts = states_before(math.prod(decays[1:], start=decays[0]), ends, initial)
    states = torch.cat(run_steps(decays, terms, starts), -1)
    return states.reshape(*b.shape[:TIME], -1, b.shape[-1])[..., :length, :]


def states_before(a: Tensor, b: Tensor, initial: Tensor | None) -> Tensor:
    """The state that each step starts from."""
    length = b.shape[TIME]
    first = torch.zeros_like(b[..., :1, :]) if initial is None else initial
    if is_fixed(length) and length <= MOST_STEPS:
        later = run_steps(_steps(a, length), _steps(b, length), initial)[:-1]
        return torch.cat([first, *later], TIME)
    return torch.cat([first, linear_scan(a, b, initial)], TIME)[..., :length, :]


def _steps(x: Tensor, count: int) -> list[Tensor]:
    return [x] * count if is_one(x.shape[TIME]) else list(x.split(1, TIME))


def _chunk_steps(x: Tensor, chunk: int) -> list[Tensor]:
    """For each step of a chunk, (..., chunks, inner)."""
    if is_one(x.shape[TIME]):
        return [x] * chunk
    x = F.pad(x, (0, 0, 0, -x.shape[TIME] % chunk))
    return list(x.reshape(*x.shape[:TIME], -1, chunk * x.shape[-1]).split(x.shape[-1], -1))


def _by_doubling(a: Tensor, b: Tensor, initial: Tensor | None) -> Tensor:
    """For a dynamic length of at least 2. Each round doubles the steps that a state has seen."""
    length, rounds = b.shape[TIME], _LEAST_ROUNDS
    while length > 2**rounds:  # the comparison that fails bounds the valid range
        rounds += 2
    is_later = torch.arange(length).float().clamp(max=1)[:, None]
    if initial is not None:
        b = b + a * initial * (1 - is_later)
    a = a * is_later  # so whatever a shift brings in at the front is multiplied by zero
    for shift in (2**index for index in range(rounds)):
        front = shift if shift <= 2 else torch.sym_min(shift, length)
        a, b = (
            a * torch.cat([a[..., :front, :], a], TIME)[..., :length, :],
            a * torch.cat([b[..., :front, :], b], TIME)[..., :length, :] + b,
        )
    return b
