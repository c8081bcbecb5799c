"""Attention, rotary positions and DepthART's scan."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import same_sizes
from patcher.onnx.operators.registry import choose, reads
from patcher.onnx.values import is_known
from patcher.scans.selective import selective_scan


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def in_window(q: Tensor, k: Tensor, offset: Any, left: int, right: int) -> list[Tensor]:
    """The keys that each query may see. A reach below 0 has no bound."""
    ahead = torch.arange(k.shape[2]) - (torch.arange(q.shape[2])[:, None] + offset)
    bounds = (ahead, right), (-ahead, left)
    return [distance <= reach for distance, reach in bounds if reach >= 0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor],
    scale: float | None,
    softcap: float = 0,
    stage: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the scores at a `stage` on their way to be weights.

    A mask is added if it has floats. A query that may see no key gets zeros.
    """
    bias: Any = sum(mask for mask in masks if mask.is_floating_point())
    allowed = [mask.bool() for mask in masks if not mask.is_floating_point()]
    if isinstance(bias, Tensor) and not (is_known(*masks) and bias.isfinite().all()):
        allowed.append(bias != -math.inf)
        bias = bias.clamp(min=torch.finfo(torch.float32).min)
    visible = math.prod(allowed[1:], start=allowed[0]) if allowed else None
    if not softcap and stage is None and not (allowed and isinstance(bias, Tensor)):
        mask = bias if isinstance(bias, Tensor) else visible
        is_grouped = not same_sizes(q.shape[1:2], k.shape[1:2])
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=is_grouped
        ), None
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    raw = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    capped = (raw / softcap).tanh() * softcap if softcap else raw
    scores = masked = capped + bias
    if visible is None:
        weights = scores.softmax(-1)
    else:
        masked, sees_any = scores.masked_fill(~visible, -math.inf), visible.any(-1, keepdim=True)
        weights = scores.masked_fill(~visible & sees_any, -math.inf).softmax(-1) * sees_any
    stages = {None: None, 0: raw, 1: capped, 2: masked, 3: weights}
    return weights @ v, choose("qk_matmul_output_mode", stage, stages)


@reads("Attention", no_effect=["softmax_precision"])
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    outputs: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    is_merged = q.ndim == 3
    q = split_heads(q, q_num_heads)
    k = split_heads(k, kv_num_heads)
    v = split_heads(v, kv_num_heads)
    offset: Any = 0
    masks = []
    if past_key is not None and past_value is not None:
        k, v, offset = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2), past_key.shape[2]
    elif lengths is not None:
        offset = lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    if lengths is not None:
        masks.append(torch.arange(k.shape[2]) < lengths.reshape(-1, 1, 1, 1))
    if mask is not None:
        if not same_sizes(mask.shape[-1:], k.shape[2:3]):  # the keys that it leaves out are hidden
            hidden = -math.inf if mask.is_floating_point() else 0
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=hidden)
        masks.append(mask)
    masks += in_window(q, k, offset, left_window_size, 0 if is_causal else right_window_size)
    y, scores = attend(
        q, k, v, masks, scale, softcap, qk_matmul_output_mode if outputs > 3 else None
    )
    return merge_heads(y) if is_merged else y, k, v, scores


@reads("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int | None = None,
) -> Tensor:
    heads = split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cos, sin = F.embedding(positions, cos), F.embedding(positions, sin)
    cos, sin = (angles[:, None, :, : width // 2] for angles in (cos, sin))
    turned = heads[..., :width]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    y = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    if not same_sizes([width], heads.shape[-1:]):
        y = torch.cat([y, heads[..., width:]], -1)
    return y if x.ndim == 4 else merge_heads(y)


@reads("com.depthart.SelectiveScan", no_effect=["out_float"])
def scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    delta_softplus: int = 1,
) -> Tensor:
    return selective_scan(u, delta, A, B, C, D, None, bias, bool(delta_softplus))
