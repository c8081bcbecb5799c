"""The pass that finds hand-written attention and norms, which ncnn has single layers for."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from patcher.graph.sizes import is_fixed, is_one, same_sizes
from patcher.lowering.affine import into_the_layer_after, into_the_layer_before
from patcher.lowering.flat_values import steady_centring, steady_norm
from patcher.lowering.native import NATIVE, Kind
from patcher.lowering.operands import is_constant, made_by, node_of, result_shape, upstream
from patcher.lowering.operators import Handlers, NotFused
from patcher.lowering.special_values import HUGE

aten = torch.ops.aten

NOT_FUSED = "not_fused"  # in the list of patches, with the reason
_SLOW_ATTENTION = "attention stays several layers, and is slower, as"


def _number(x: Any) -> float | None:
    if isinstance(x, Tensor):
        return float(x) if is_constant(x) and x.numel() == 1 else None
    return x


def _mean_of(x: Any) -> Tensor | None:
    """The operand, if `x` is a mean along the last axis."""
    mean = made_by(x, aten.mean.dim)
    return mean[0] if mean and list(mean[1]) == [x.ndim - 1] else None


def _is_same(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and node_of(a) is node_of(b)


def _normalized(x: Tensor, spread: Any, root: Any) -> Tensor | None:
    """`x` in a norm layer, if `spread` is root(mean(x * x) + eps)."""
    rooted = made_by(spread, root)
    terms = rooted and made_by(rooted[0], aten.add.Tensor)
    mean = terms and made_by(terms[0], aten.mean.dim)
    factors = mean and made_by(mean[0], aten.square.default, aten.mul.Tensor)
    if not (terms and factors and all(isinstance(f, Tensor) and _is_same(f, x) for f in factors)):
        return None
    if (eps := _number(terms[1])) is None:
        raise NotFused("a norm stays several layers, as its epsilon is not one constant")
    centred, is_last = made_by(x, aten.sub.Tensor), _mean_of(terms[0]) is not None
    source = centred[0] if centred and _is_same(_mean_of(centred[1]), centred[0]) else None
    if is_last and is_fixed(*x.shape[-1:]):
        norm = F.rms_norm if source is None else F.layer_norm
        return norm(x if source is None else source, x.shape[-1:], eps=eps)
    if is_last and source is not None and x.ndim == 3 and is_fixed(x.shape[1]):  # over time
        return aten.group_norm(source, x.shape[1], None, None, eps)
    raise NotFused("a norm stays several layers, as it is not along a last axis of fixed size")


def _absorbed(op: Any, x: Tensor, vector: Any) -> Tensor | None:
    """A norm that takes over the constant gain or bias after it."""
    if not (isinstance(vector, Tensor) and is_constant(vector) and x.ndim >= vector.ndim > 0):
        return None
    if vector.numel() != vector.shape[-1] or not same_sizes(vector.shape[-1:], x.shape[-1:]):
        return None
    vector = vector.flatten().to(x.dtype)
    if (norm := made_by(x, aten.rms_norm.default)) and op is aten.mul.Tensor:
        source, shape, gain, *eps = norm
        return aten.rms_norm(source, shape, gain * vector, *eps)
    if norm := made_by(x, aten.layer_norm.default):
        source, shape, gain, bias, *eps = norm
        affine = (gain * vector, bias * vector) if op is aten.mul.Tensor else (gain, bias + vector)
        return aten.layer_norm(source, shape, *affine, *eps)
    return None


def _norms(op: Any, a: Tensor, b: Any) -> Any:
    if not isinstance(b, Tensor):
        return NotImplemented
    found = [_normalized(a, b, aten.sqrt.default)] if op is aten.div.Tensor else []
    for x, other in ((a, b), (b, a)):
        if op is aten.mul.Tensor:
            found.append(_normalized(x, other, aten.rsqrt.default))
        if op in (aten.mul.Tensor, aten.add.Tensor):
            found.append(_absorbed(op, x, other))
    return next((fused for fused in found if fused is not None), NotImplemented)


def _regrouped(x: Tensor) -> Tensor:
    """Looks through a reshape that only merges or splits the heads."""
    source = made_by(x, aten.reshape.default)
    return source[0] if source and same_sizes(source[0].shape[-2:], x.shape[-2:]) else x


def _with_heads(x: Tensor, current: Any, wanted: Any) -> Tensor:
    """`x`, which broadcasts over the heads of shape `current`, for the heads of `wanted`."""
    if all(map(is_one, x.shape[:-2])):
        return x.reshape(x.shape[-2:])
    return x.expand(*current[:-2], *x.shape[-2:]).reshape(*wanted[:-2], *x.shape[-2:])


def _is_gate(x: Tensor) -> bool:
    """Plus or minus infinity throughout, as `where` uses for `masked_fill(-inf)`."""
    if is_constant(x):
        return bool(x.isinf().all())
    if negated := made_by(x, aten.neg.default):
        return _is_gate(negated[0])
    factors = made_by(x, aten.mul.Tensor)
    return bool(factors and _number(factors[1]) == HUGE)


def _scores(x: Tensor, shape: Any, depth: int = 8) -> tuple[Tensor, Tensor, float, list] | None:
    """q, k, the scale and the masks, if `x` is q k^T * scale + masks. Heads are as in `shape`."""
    x = _regrouped(x)
    if product := made_by(x, aten.matmul.default):
        q, k = (_with_heads(part, x.shape, shape) for part in (product[0], product[1].mT))
        return q, k, 1.0, []
    op = node_of(x).target
    operands = made_by(x, aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.minimum.default)
    if not (operands and depth):
        return None
    for inner, other in (operands, operands[::-1]):
        is_scaling = op in (aten.mul.Tensor, aten.div.Tensor)
        if is_scaling != (_number(other) is not None) or not isinstance(inner, Tensor):
            continue
        if op is aten.minimum.default and not _is_gate(other):
            continue
        if same_sizes(inner.shape, x.shape) and (found := _scores(inner, shape, depth - 1)):
            q, k, scale, masks = found
            if not is_scaling:
                mask = other.clamp(max=0) if op is aten.minimum.default else other
                return q, k, scale, [*masks, _with_heads(torch.atleast_2d(mask), x.shape, shape)]
            factor = _number(other) or math.nan
            factor = factor if op is aten.mul.Tensor else 1 / factor
            if factor > 0 and (op is aten.mul.Tensor or inner is operands[0]):
                return q, k, scale * factor, [mask * factor for mask in masks]
    return None


def _follows_product(scores: Tensor) -> bool:
    def passes(node: Node) -> bool:
        kind = NATIVE[node.target].kind if node.target in NATIVE else None
        return kind in (Kind.POINTWISE, Kind.BINARY, Kind.RESHAPE, Kind.PERMUTE)

    return any(node.target is aten.matmul.default for node in upstream(scores, passes))


def _attention(op: Any, weights: Tensor, v: Tensor) -> Any:
    softmax = made_by(_regrouped(weights), aten.softmax.int)
    if not softmax or not _follows_product(softmax[0]):
        return NotImplemented
    if softmax[1] != softmax[0].ndim - 1:
        raise NotFused(f"{_SLOW_ATTENTION} its softmax is not along the keys")
    if not same_sizes(weights.shape[:-1], result_shape()[:-1]):
        raise NotFused(f"{_SLOW_ATTENTION} its values have more heads than its scores")
    if not (found := _scores(softmax[0], weights.shape)):
        raise NotFused(f"{_SLOW_ATTENTION} its scores are more than q @ k, a scale and masks")
    q, k, scale, masks = found
    q, k, v = (x.expand(*weights.shape[:-2], *x.shape[-2:]).float() for x in (q, k, v))
    mask = sum(masks[1:], masks[0]).float() if masks else None
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _arithmetic(op: Any, a: Tensor, b: Any) -> Any:
    for handler in (_norms, steady_centring, into_the_layer_before):
        if (result := handler(op, a, b)) is not NotImplemented:
            break
    return result


def _layers(op: Any, *args: Any, **options: Any) -> Any:
    is_norm = op in (aten.layer_norm.default, aten.group_norm.default)
    return steady_norm(op, *args) if is_norm else into_the_layer_after(op, *args, **options)


FUSE: Handlers = {
    Kind.BINARY: _arithmetic,
    Kind.MATMUL: _attention,
    Kind.BATCHED: _layers,
    Kind.ROWS: _layers,
}
