"""The public scan: its arguments, the choice of form, and the loop that it is judged against."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import UsageError
from patcher.graph.claims import assume
from patcher.graph.sizes import is_fixed
from patcher.plugins import REFERENCE_NOTES, SCAN_REFERENCE
from patcher.scans import forms
from patcher.scans.linear import chunk_for
from patcher.torch_private import without_modes

METHODS = {"chunked": forms.chunked, "pairwise": forms.pairwise, "log": forms.log_space}
_DEFAULT_CHUNKS = {"pairwise": 14, "log": 4}
_MATRIX_CHUNK = 32
_LARGEST_EXPONENT = 80  # e^88 overflows float32, and the terms need room too


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    initial_state: Tensor | None = None,
    *,
    method: str = "chunked",
    chunk_size: int | None = None,
) -> Any:
    """Mamba's selective scan, with the arguments of `mamba_ssm`, as a short graph that exports.

    u and z are (batch, channels, length), and so is delta, whose channels are repeated if they are
    fewer. A is (channels, states); as (heads, 1) it gives each head one rate, like Mamba-2.
    B and C are (batch, groups, states, length), (batch, states, length) or (channels, states).
    The initial and the last state are (batch, channels, states).
    """
    check_method(method, chunk_size)
    B, C = _checked(u, delta, A, B, C, D, z, delta_bias, initial_state)
    dtype = torch.promote_types(u.dtype, torch.float32)
    x, dt, A, B, C = (tensor.to(dtype) for tensor in (u, delta, A, B, C))
    initial = None if initial_state is None else initial_state.to(dtype)
    if delta_bias is not None:
        dt = _repeated(dt, 1, len(delta_bias)) + delta_bias[:, None]
    dt = F.softplus(dt) if delta_softplus else dt

    has_heads = method == "chunked" and A.shape[1] == 1 < B.shape[2]
    has_heads = has_heads and len(A) % math.lcm(B.shape[1], dt.shape[1]) == 0
    width = len(A) if has_heads else x.shape[1]
    dt, A = _repeated(dt, 1, width), _repeated(A, 0, width)
    chunk = chunk_size or _DEFAULT_CHUNKS.get(method, _MATRIX_CHUNK if has_heads else None)
    chunk = chunk or chunk_for(_length(x))
    if method == "log":
        _refuse_overflow(dt, A, chunk)
    if (notes := REFERENCE_NOTES.get()) is not None:
        notes.add(SCAN_REFERENCE)
        y, last = _plain_loop(x, dt, A, B, C, initial)
    else:
        A = A if has_heads else A.expand(-1, B.shape[2])
        form = forms.one_rate_per_head if has_heads else METHODS[method]
        y, last = form(_terms(x, dt, A, B, C, initial, chunk))
        y, last = y.reshape(*x.shape[:2], -1)[..., : _length(x)], last.flatten(1, 2)

    y = y if D is None else y + x * D[:, None]
    y = (y if z is None else y * F.silu(z)).to(u.dtype)
    return (y, last) if return_last_state else y


def check_method(method: str, chunk_size: int | None) -> None:
    if method not in METHODS:
        raise UsageError(f"the scan method must be one of {', '.join(METHODS)}, not {method!r}")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise UsageError(f"the chunk size must be a positive whole number, not {chunk_size!r}")


def _length(x: Tensor) -> int:
    """Under `torch.jit.trace` a size is a tensor, and the chunks need a number."""
    return int(x.shape[-1]) if isinstance(x.shape[-1], Tensor) else x.shape[-1]


def _checked(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *optional: Tensor | None
) -> tuple[Tensor, Tensor]:
    """B and C as (batch, groups, states, length), once all the shapes are seen to fit."""
    if u.ndim != 3 or A.ndim != 2 or delta.ndim != 3 or A.is_complex() or 0 in u.shape:
        raise UsageError(
            "selective_scan takes u and delta as (batch, channels, length) and a real A as "
            f"(channels, states), not {list(u.shape)}, {list(delta.shape)} and {list(A.shape)}"
        )
    batch, channels, length = u.shape
    B, C = (v[None, :, :, None].expand(batch, -1, -1, length) if v.ndim == 2 else v for v in (B, C))
    B, C = (v.unsqueeze(1) if v.ndim == 3 else v for v in (B, C))
    states = B.shape[2] if A.shape[1] == 1 and B.ndim == 4 else A.shape[1]

    def divisor(x: Tensor | None, axis: int) -> int:
        is_divisor = x is not None and x.ndim > axis and channels % max(x.shape[axis], 1) == 0
        return x.shape[axis] if x is not None and is_divisor else channels

    D, z, bias, initial = optional
    for name, x, wanted in (
        ("delta", delta, (batch, divisor(delta, 1), length)),
        ("A", A, (divisor(A, 0), A.shape[1])),
        ("B", B, (batch, divisor(B, 1), states, length)),
        ("C", C, (batch, divisor(C, 1), states, length)),
        ("D", D, (channels,)),
        ("z", z, u.shape),
        ("delta_bias", bias, (max(divisor(bias, 0), delta.shape[1]),)),
        ("initial_state", initial, (batch, channels, states)),
    ):
        if x is not None and x.shape != wanted:
            raise UsageError(f"selective_scan's {name} must be {list(wanted)}, not {list(x.shape)}")
    groups = math.lcm(B.shape[1], C.shape[1])
    return _repeated(B, 1, groups), _repeated(C, 1, groups)


def _repeated(x: Tensor, axis: int, size: int) -> Tensor:
    return x if x.shape[axis] == size else x.repeat_interleave(size // x.shape[axis], axis)


def _terms(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None, chunk: int
) -> forms.Terms:
    """Pads with zeros: a step of 0 leaves the state as it is."""
    length, groups = _length(u), B.shape[1]
    # PyTorch takes a size of 1 for fixed, so a dynamic length always has two chunks.
    chunks = -(-length // chunk) if is_fixed(length) else length // chunk + 2

    def cut(x: Tensor) -> Tensor:
        # One more than can be needed: a crop that happens to take everything is not recorded.
        x = F.pad(x, (0, chunks * chunk - length if is_fixed(length) else 2 * chunk + 1))
        return x[..., : chunks * chunk].reshape(
            x.shape[0], groups, x.shape[1] // groups, chunks, chunk
        )

    is_shared = dt.shape[1] != u.shape[1]
    x = (u.unflatten(1, (dt.shape[1], -1)) * dt.unsqueeze(2)).flatten(1, 2) if is_shared else u * dt
    first = None if initial is None else initial.unflatten(1, (groups, -1))
    B, C = (cut(v.flatten(1, 2)) for v in (B, C))
    return forms.Terms(cut(x), cut(dt), A.unflatten(0, (groups, -1)), B, C, first)


def _refuse_overflow(dt: Tensor, A: Tensor, chunk: int) -> None:
    steps = F.pad(dt.detach().abs(), (0, 2 * chunk + 1))[..., : (_length(dt) // chunk + 2) * chunk]
    steps = steps.unflatten(-1, (-1, chunk))
    exponents = steps[..., 1:].sum(-1) * A.detach().abs().amax(-1, keepdim=True)
    if torch.compiler.is_exporting():
        claim = f"no chunk of a scan in the log form decays by more than e^-{_LARGEST_EXPONENT}"
        assume(exponents <= _LARGEST_EXPONENT, claim)
    elif (exponent := float(exponents.max())) > _LARGEST_EXPONENT:
        raise UsageError(
            f"the log form would overflow: a chunk of {chunk} steps decays by e^-{exponent:.0f}, "
            f"and float32 has room for e^-{_LARGEST_EXPONENT}; use a smaller chunk or `chunked`"
        )


def _plain_loop(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    with without_modes():
        channels, dtype = u.shape[1], u.dtype
        dt, A = _repeated(dt, 1, channels), _repeated(A, 0, channels).double()
        state = torch.zeros(()) if initial is None else initial
        y = []
        for step in zip(*(x.double().unbind(-1) for x in (u, dt, B, C)), strict=True):
            u_t, dt_t = (x.unsqueeze(-1) for x in step[:2])
            B_t, C_t = (_repeated(x, 1, channels) for x in step[2:])
            state = (dt_t * A).exp() * state + dt_t * u_t * B_t
            y.append((state * C_t).sum(-1))
        return torch.stack(y, -1).to(dtype), state.to(dtype)
