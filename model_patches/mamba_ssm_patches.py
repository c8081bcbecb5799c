"""mamba_ssm and causal_conv1d, whose kernels need a GPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import module_patch, selective_scan

_KERNEL = "it is a compiled kernel"
_INTERFACE = "mamba_ssm.ops.selective_scan_interface"
_TRITON = "mamba_ssm.ops.triton"


@module_patch(
    f"{_INTERFACE}:selective_scan_fn",
    f"{_INTERFACE}:selective_scan_ref",
    why="it is a compiled kernel, or a loop over the sequence",
    kernel=True,
)
def mamba_scan(u: Tensor, delta: Tensor, A: Tensor, *args: Any, **options: Any) -> Any:
    return NotImplemented if A.is_complex() else selective_scan(u, delta, A, *args, **options)


@module_patch("causal_conv1d:causal_conv1d_fn", why=_KERNEL, kernel=True)
def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **streaming: Any,
) -> Any:
    if _any_set(streaming):
        return NotImplemented
    y = F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(y) if activation else y


@module_patch(f"{_INTERFACE}:mamba_inner_fn", why=_KERNEL, kernel=True)
def mamba_block(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
    **variants: Any,
) -> Any:
    if B is not None or C is not None or _any_set(variants):
        return NotImplemented
    x, z = xz.chunk(2, 1)
    x = causal_convolution(x, conv1d_weight[:, 0], conv1d_bias, "silu")
    widths = [delta_proj_weight.shape[1], A.shape[1], A.shape[1]]
    step, B, C = F.linear(x.mT, x_proj_weight).split(widths, -1)
    delta = F.linear(step, delta_proj_weight).mT
    y = selective_scan(x, delta, A, B.mT, C.mT, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


@module_patch(f"{_TRITON}.ssd_combined:mamba_chunk_scan_combined", why=_KERNEL, kernel=True)
def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **packing: Any,
) -> Any:
    """x is (batch, length, heads, width), and B and C are (batch, length, groups, states)."""
    if _any_set(packing):
        return NotImplemented
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    y, last = selective_scan(
        x.flatten(2).mT,
        dt.mT,
        A[:, None],
        B.movedim(1, -1),
        C.movedim(1, -1),
        None if D is None else D.reshape(len(A), -1).expand(x.shape[2:]).flatten(),
        None if z is None else z.flatten(2).mT,
        return_last_state=True,
        initial_state=None if initial_states is None else initial_states.flatten(1, 2),
    )
    y = y.mT.reshape(x.shape).contiguous()
    return (y, last.unflatten(1, x.shape[2:])) if return_final_states else y


@module_patch(f"{_TRITON}.ssd_combined:mamba_split_conv1d_scan_combined", why=_KERNEL, kernel=True)
def mamba2_block(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    **streaming: Any,
) -> Any:
    heads, mixed = len(A), len(conv1d_weight)
    width = heads * (headdim or D.shape[1])
    if _any_set(streaming) or zxbcdt.shape[-1] != width + mixed + heads:
        return NotImplemented
    z, xbc, dt = zxbcdt.split([width, mixed, heads], -1)
    xbc = causal_convolution(xbc.mT, conv1d_weight, conv1d_bias, activation).mT
    x, B, C = xbc.split([width, *[(mixed - width) // 2] * 2], -1)
    x, B, C = (v.unflatten(-1, (n, -1)) for v, n in ((x, heads), (B, ngroups), (C, ngroups)))
    y = mamba2_scan(x, dt, A, B, C, chunk_size, D, None, dt_bias, None, True, dt_limit).flatten(2)
    if rmsnorm_weight is None:
        y = y * F.silu(z)
    else:
        y = gated_norm(y, rmsnorm_weight, None, z, rmsnorm_eps, width // ngroups, norm_before_gate)
    return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)


@module_patch(
    f"{_TRITON}.mamba3.mamba3_siso_combined:mamba3_siso_combined", why=_KERNEL, kernel=True
)
def mamba3_scan(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    chunk_size: int = 64,
    **streaming: Any,
) -> Any:
    """A step's input enters the state in two parts, now and at the next step. Here both enter
    now, which makes it Mamba-2's scan, and the output takes the second part back."""
    if _any_set(streaming):
        return NotImplemented
    turns = (Angles.tanh() * math.pi * DT.mT[..., None]).cumsum(1)
    turns = F.pad(turns, (0, Q.shape[-1] // 2 - turns.shape[-1]))

    def rotated(x: Tensor, bias: Tensor) -> Tensor:
        x = x.repeat_interleave(len(bias) // x.shape[2], 2) + bias
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], turns.cos(), turns.sin()
        return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1)

    q, k, now = rotated(Q, Q_bias), rotated(K, K_bias), Trap.sigmoid() * DT
    later, decay = F.pad(DT - now, (-1, 1)), (-ADT).clamp(min=1e-12)
    x = V * ((now + later) / decay).mT[..., None]
    y = mamba2_scan(x, decay.mT, -torch.ones(len(K_bias)), k, q, chunk_size)
    y = y + V * ((0 if D is None else D) - later.mT * (q * k).sum(-1))[..., None]
    return y if Z is None else y * F.silu(Z)


@module_patch(f"{_TRITON}.layernorm_gated:rmsnorm_fn", why=_KERNEL, kernel=True)
def gated_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    gate, size = 1 if z is None else F.silu(z), group_size or len(weight)
    before, after = (1, gate) if norm_before_gate else (gate, 1)
    y = F.rms_norm((x * before).unflatten(-1, (-1, size)), [size], eps=eps).flatten(-2) * weight
    return (y if bias is None else y + bias) * after


@module_patch(f"{_TRITON}.layer_norm:layer_norm_fn", why=_KERNEL, kernel=True)
def add_and_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    **variants: Any,
) -> Any:
    if _any_set(variants):
        return NotImplemented
    x = x if residual is None else x + residual
    y = (F.rms_norm if is_rms_norm else F.layer_norm)(x, weight.shape, weight, eps=eps)
    y = y if bias is None else y + bias
    return (y, x) if prenorm else y


@module_patch(f"{_TRITON}.layer_norm:rms_norm_fn", why=_KERNEL, kernel=True)
def add_and_rms_norm(*args: Any, **options: Any) -> Any:
    return add_and_norm(*args, **options, is_rms_norm=True)


def _any_set(options: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) or value for value in options.values())
