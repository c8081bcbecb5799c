"""Folds constant gains and biases into the convolution or the linear layer beside them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.lowering.operands import (
    is_constant,
    is_read_once,
    is_table,
    made_by,
    node_of,
    upstream,
    with_defaults,
)
from patcher.lowering.operators import NotFused

aten = torch.ops.aten

_FORWARD = aten.conv1d.default, aten.conv2d.default, aten.conv3d.default
_TRANSPOSED = aten.conv_transpose1d.default, aten.conv_transpose2d.input
_ARITHMETIC = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
_LARGEST_PADDING = 8  # a larger one would widen the range that int8 has to cover


@dataclass(frozen=True)
class _Affine:
    """`source * gain + bias`"""

    source: Tensor
    gain: Tensor
    bias: Tensor


def _affine(op: Any, a: Any, b: Any) -> _Affine | None:
    source, other = (b, a) if is_constant(a) else (a, b)
    if op not in _ARITHMETIC or not is_constant(other) or not source.is_floating_point():
        return None
    number, one, zero = torch.as_tensor(other).float(), torch.ones(()), torch.zeros(())
    if op is aten.add.Tensor:
        gain, bias = one, number
    elif op is aten.sub.Tensor:
        gain, bias = (one, -number) if source is a else (-one, number)
    elif op is aten.mul.Tensor or source is a:
        gain, bias = number if op is aten.mul.Tensor else 1 / number, zero
    else:
        return None
    return _Affine(source, gain, bias) if (gain + bias).isfinite().all() else None


def into_the_layer_before(op: Any, a: Any, b: Any) -> Any:
    affine = _affine(op, a, b)
    if not (
        affine and (call := made_by(affine.source, *_FORWARD, *_TRANSPOSED, aten.linear.default))
    ):
        return NotImplemented
    layer, y = node_of(affine.source).target, affine.source
    x, weight, bias, *options = with_defaults(call, None, None, None)
    channels = y.ndim - 1 if layer is aten.linear.default else 1
    for each in (affine.gain, affine.bias):
        sizes = (1,) * (y.ndim - each.ndim) + each.shape
        if each.ndim > y.ndim or each.numel() not in (1, sizes[channels]):
            return NotImplemented
    if max(affine.gain.numel(), affine.bias.numel()) not in (1, y.shape[channels]):
        return NotImplemented
    gain, is_scaled = affine.gain.flatten(), bool((affine.gain != 1).any())
    rows = int(layer in _TRANSPOSED)
    if weight.shape[rows] != y.shape[channels]:
        return NotImplemented
    if is_scaled and is_table(weight):
        raise NotFused("a gain stays a layer, as the weights before it are the embeddings too")
    if not is_read_once(y):
        raise NotFused("a gain or a bias stays a layer, as its operand has other readers")
    if is_scaled:
        weight = (weight.movedim(rows, -1) * gain).movedim(-1, rows).contiguous()
    bias = torch.zeros(y.shape[channels]) if bias is None else bias
    return layer(x, weight, bias * gain + affine.bias.flatten(), *options)  # type: ignore[operator]


def into_the_layer_after(op: Any, x: Tensor, *call: Any, **named: Any) -> Any:
    if op not in _FORWARD or named or not is_read_once(x) or not (affine := _scalar_affine(x)):
        return NotImplemented
    weight, bias, stride, padding, *options = with_defaults(call, None, None, [1], [0])
    while is_read_once(affine.source) and (inner := _scalar_affine(affine.source)):
        affine = _Affine(
            inner.source, inner.gain * affine.gain, inner.bias * affine.gain + affine.bias
        )
    x, gain, shift = affine.source, affine.gain.item(), affine.bias.item()
    if _is_rounded(x):
        return NotImplemented  # its step is how a quantised model's int8 is found again
    if shift and any(padding):
        if abs(shift) > _LARGEST_PADDING * abs(gain) or x.ndim != 4:
            raise NotFused("a bias stays a layer, as the padding after it must not get it")
        x = F.pad(x, [n for n in reversed(padding) for _ in "ab"], value=-shift / gain)
        padding = [0] * len(padding)
    bias = weight.flatten(1).sum(1) * shift + (0 if bias is None else bias)
    rank = x.ndim - 2
    stride, padding = (each * (rank // len(each)) for each in (list(stride), list(padding)))
    return op(x, weight * gain, bias, stride, padding, *options)


def _scalar_affine(x: Tensor) -> _Affine | None:
    operands = made_by(x, *_ARITHMETIC)
    affine = operands and _affine(node_of(x).target, *operands)
    is_scalar = affine and affine.gain.numel() == affine.bias.numel() == 1
    return affine if affine and is_scalar and affine.source.ndim == x.ndim else None


def _is_rounded(x: Tensor) -> bool:
    nodes = upstream(
        x, lambda node: node.target is aten.clamp.default or node.target in _ARITHMETIC[:2]
    )
    return any(node.target is aten.round.default for node in nodes)
