"""onnxruntime's own forms of attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import same_sizes
from patcher.onnx.choices import assume
from patcher.onnx.operators.attention import (
    attend,
    in_window,
    merge_heads,
    rotary_embedding,
    split_heads,
)
from patcher.onnx.operators.matrices import linear
from patcher.onnx.operators.registry import reads

_HIDDEN = -10_000.0  # what is added to a hidden score, unless the node says


def _key_mask(mask: Tensor, k: Tensor) -> Tensor:
    """From the length of each sequence, its end and then its start, or a flag for each key."""
    if mask.ndim > 1:
        if mask.ndim > 3:
            raise Unsupported("its mask has four axes")
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    places, bounds = torch.arange(k.shape[2]), mask.reshape(-1, 1, 1, 1)
    if same_sizes(mask.shape, k.shape[:1]):
        return places < bounds
    ends, starts = bounds.split(k.shape[0])
    return (places < ends) & (places >= starts)


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _HIDDEN,
) -> Tensor:
    seen = [] if mask is None else [_key_mask(mask, k)]
    seen += in_window(q, k, k.shape[2] - q.shape[2], -1, 0 if unidirectional else -1)
    terms = [(1 - x.float()) * mask_filter_value for x in seen] + ([] if bias is None else [bias])
    total: Any = sum(terms[1:], terms[0]) if terms else None
    return merge_heads(F.scaled_dot_product_attention(q, k, v, total, scale=scale or None))


@reads(
    "com.microsoft.Attention",
    passes_on_to=_masked, limits="no rotary positions, and no shared buffer",
    defaults={"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0},
)  # fmt: skip
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    outputs: int,
    **options: Any,
) -> Any:
    widths = qkv_hidden_sizes or [weight.shape[1] // 3] * 3
    biases = [None] * 3 if bias is None else bias.split(widths)
    parts = zip(weight.T.split(widths), biases, strict=True)
    q, k, v = (split_heads(linear(x, *part), num_heads) for part in parts)
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    y = _masked(q, k, v, mask, score_bias, **options)
    return (y, torch.stack([k, v])) if outputs > 1 else y


@reads("com.microsoft.MultiHeadAttention", passes_on_to=_masked, limits="no shared buffer")
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Any:
    if k is None or v is None:
        raise Unsupported("its queries, keys and values are packed together")
    if bias is not None:  # keys and values that are split into heads have theirs already
        widths = [q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]]
        pairs = zip((q, k, v), bias.split(widths), strict=True)
        q, k, v = (x + shift if x.ndim == 3 else x for x, shift in pairs)
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    return _masked(q, k, v, mask, score_bias, **options), k, v


@reads("com.microsoft.RotaryEmbedding", defaults={"scale": 1, "is_packed_batching": 0})
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Tensor:
    if positions.ndim == 1:  # only the first
        positions = positions + torch.arange(x.shape[-2])[None]
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, positions, num_heads=heads, **options)


@reads(
    "com.microsoft.GroupQueryAttention",
    chooses=True, limits="no padding, and no shared buffer",
    defaults={"causal": 1, "qk_output": 0, "smooth_softmax": -1},
)  # fmt: skip
def grouped_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: Any,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> Any:
    if k is None or v is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_heads(q, sum(heads)).split(heads, 1)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    offset = 0 if past_key is None else past_key.shape[2]
    assume("no sequence is padded", last_places + 1 != offset + q.shape[2])
    if do_rotary and cos is not None and sin is not None:
        angles = [table[None, offset : offset + q.shape[2]] for table in (cos, sin)]
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
        q, k = (rotary_embedding(x, *angles, **options) for x in (q, k))  # type: ignore[arg-type]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    masks = in_window(q, k, offset, local_window_size - 1, 0)
    return merge_heads(attend(q, k, v, masks, scale or None, softcap)[0]), k, v
