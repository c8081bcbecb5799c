"""Attention, brought to the one form that ncnn's SDPA layer takes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, is_one
from patcher.lowering.operands import is_constant, result_shape, with_defaults, with_rank
from patcher.lowering.simplify import unexpanded
from patcher.plugins import rule

aten = torch.ops.aten

_HIDDEN = 1e30  # taken from a hidden score; `net/masks.py` keeps it finite in fp16
_FUSED = "pnnx does not convert the fused kernel that a trace without gradients holds"


@rule(
    aten.scaled_dot_product_attention,
    why="ncnn's SDPA needs one batch and a full float mask, and is silently wrong with others",
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Unsupported("its dropout is on: pass dropout_p=0 in eval mode")
    shape = result_shape()
    heads, queries, keys = shape[:-2], q.shape[-2], k.shape[-2]
    if not is_fixed(scale) or scale == 0:
        q, scale = q * scale, 1.0
    key_heads = [*heads[:-1], k.shape[-3]] if enable_gqa else heads
    q, k, v = (_one_batch(x, h) for x, h in ((q, heads), (k, key_heads), (v, key_heads)))

    sees_any = None
    if is_causal:
        mask = _additive(torch.arange(keys) <= torch.arange(queries)[:, None])
    elif mask is not None:
        mask = unexpanded(with_rank(mask, len(shape)))
        if is_constant(mask) and (mask if mask.dtype == torch.bool else mask == 0).all():
            mask = None  # it hides nothing
        elif mask.dtype == torch.bool:
            sees_any = mask.any(-1, keepdim=True)
            if not all(map(is_one, mask.shape[:-1])):
                mask = mask | ~sees_any  # no row is all minus infinity, whoever runs it in fp16
            mask = _additive(mask)
    if mask is not None:
        is_shared = all(map(is_one, mask.shape[:-2]))
        mask = mask.expand(*mask.shape[:-2], queries, keys).to(q.dtype)
        mask = _one_batch(mask, mask.shape[:-2] if is_shared else heads)
    y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return y.reshape(shape) if sees_any is None else y.reshape(shape) * sees_any


def _one_batch(x: Tensor, heads: Any) -> Tensor:
    return x.expand(*heads, *x.shape[-2:]).reshape(1, math.prod(heads), *x.shape[-2:])


def _additive(visible: Tensor) -> Tensor:
    return (visible.float() - 1) * _HIDDEN


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: Any = None) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return scores if mask is None else scores + mask


@rule(aten._scaled_dot_product_flash_attention_for_cpu, why=_FUSED)
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> tuple[Tensor, Tensor]:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if is_causal:
        causal = _additive(torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None])
        attn_mask = causal if attn_mask is None else attn_mask + causal
    y = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, scale=scale)
    return y, _scores(q, k, attn_mask, scale).logsumexp(-1)


@rule(aten._native_multi_head_attention, why=_FUSED)
def multi_head_attention(
    q: Tensor, k: Tensor, v: Tensor, width: int, heads: int, *args: Any
) -> tuple[Tensor, Tensor]:
    in_weight, in_bias, out_weight, out_bias, *rest = args
    mask, _, average, mask_type = with_defaults(tuple(rest), None, True, True, None)
    q, k, v = (
        F.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for parts in zip((q, k, v), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    if mask is not None:  # the kernel hides whatever is not 0
        mask = _additive(~(mask[:, None, None] if mask_type == 1 else mask).bool())
    y = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    weights = _scores(q, k, mask).softmax(-1)
    return F.linear(y, out_weight, out_bias), weights.mean(1) if average else weights


@rule(aten._transformer_encoder_layer_fwd, why=_FUSED)
def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    uses_gelu, norm_first, eps = args[4:7]
    norm1, norm2, inner, outer = (args[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type = (*args[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        options = mask, False, True, mask_type
        return multi_head_attention(x, x, x, width, heads, *args[:4], *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *inner)), *outer)

    for block, (weight, bias) in ((attend, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
