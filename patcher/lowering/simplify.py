"""Local rewrites of native calls, so that rules need not care how they add up."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_one, same_sizes
from patcher.lowering.native import Kind
from patcher.lowering.operands import is_constant, made_by, result_shape, with_size
from patcher.lowering.own_operators import relabel

aten = torch.ops.aten

_NEUTRAL_RIGHT = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
_NEUTRAL_LEFT = {aten.add.Tensor: 0, aten.mul.Tensor: 1}
_NO_OP_ON_ONE_ELEMENT = {
    aten.amax, aten.amin, aten.cumsum, aten.flip, aten.mean, aten.prod, aten.slice, aten.sum,
}  # fmt: skip


def unexpanded(x: Any) -> Any:
    """The smallest tensor of the same rank that broadcasts to `x`."""
    if not isinstance(x, Tensor):
        return x
    if not is_constant(x):
        return (made_by(x, aten.expand.default) or [x])[0]
    for dim, size in enumerate(x.shape):
        if size > 1 and (x.stride(dim) == 0 or _is_uniform(x, dim)):
            x = x.narrow(dim, 0, 1)
    return x


def _is_uniform(x: Tensor, dim: int) -> bool:
    first = x.narrow(dim, 0, 1)
    return torch.equal(first, x.narrow(dim, -1, 1)) and torch.equal(first.expand_as(x), x)


def _pointwise(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    if op is relabel and (source := made_by(x, relabel)):
        return source[0]  # the caller labels it again if it must
    if op is relabel and x.dtype == args[0]:
        return x
    if (small := unexpanded(x)) is not x:
        return op(small, *args, **options).expand(x.shape)
    return NotImplemented


def _binary(op: Any, a: Tensor, b: Any) -> Any:
    small_a, small_b = unexpanded(a), unexpanded(b)
    if _equals(small_b, _NEUTRAL_RIGHT.get(op)):
        return a.expand(result_shape())
    if isinstance(b, Tensor) and _equals(small_a, _NEUTRAL_LEFT.get(op)):
        return b.expand(result_shape())
    if small_a is not a or small_b is not b:
        return op(small_a, small_b).expand(result_shape())
    if op is aten.div.Tensor and isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5:
        return a * (1 / b)  # which is exact, as ncnn's division is not even by a power of two
    # pnnx would fuse these two into softsign and tanhshrink, which ncnn lacks.
    if op is aten.div.Tensor and made_by(_without_plus_one(b), aten.abs.default):
        return a * b.reciprocal()
    if op is aten.sub.Tensor and made_by(b, aten.tanh.default):
        return a + b * -1.0
    return NotImplemented


def _without_plus_one(x: Any) -> Tensor | None:
    terms = made_by(x, aten.add.Tensor)
    return terms[0] if terms and _equals(terms[1], 1) else None


def _equals(x: Any, number: int | None) -> bool:
    if isinstance(x, Tensor):
        return is_constant(x) and x.numel() == 1 and x.item() == number
    return x == number


def _reshape(op: Any, x: Tensor, shape: list[int]) -> Any:
    if same_sizes(x.shape, shape):
        return x
    if source := made_by(x, op):
        return source[0].reshape(shape)
    return NotImplemented


def _permute(op: Any, x: Tensor, dims: list[int]) -> Any:
    moved = [dim for dim in dims if not is_one(x.shape[dim])]
    if moved == sorted(moved):
        return x.reshape(result_shape())
    if earlier := made_by(x, op):
        return earlier[0].permute([earlier[1][dim] for dim in dims])
    return NotImplemented


def _expand(op: Any, x: Tensor, shape: list[int], **options: Any) -> Any:
    if same_sizes(x.shape, shape):
        return x
    source = made_by(x, op)
    return source[0].expand(shape) if source else NotImplemented


def _repeat(op: Any, x: Tensor, times: list[int]) -> Any:
    return x if all(count == 1 for count in times) else NotImplemented


def _concat(op: Any, tensors: list[Tensor], dim: int = 0) -> Any:
    return tensors[0] if len(tensors) == 1 else NotImplemented


def _pad(op: Any, x: Tensor, pad: list[int], *options: Any) -> Any:
    return NotImplemented if any(pad) else x


def _along_axes(op: Any, x: Tensor, dims: Any, *args: Any) -> Any:
    listed = [dims] if isinstance(dims, int) else dims
    if op.overloadpacket in _NO_OP_ON_ONE_ELEMENT and all(is_one(x.shape[d]) for d in listed):
        return x
    if op is aten.slice.Tensor:
        return _slice(x, dims, *args)
    if op is aten.softmax.int and (negated := made_by(x, aten.neg.default)):
        return op(negated[0] * -1.0, dims)  # pnnx would make it softmin, which ncnn lacks
    return NotImplemented


def _slice(x: Tensor, dim: int, start: int, end: int) -> Any:
    if same_sizes(x.shape, result_shape()):
        return x
    if (small := unexpanded(x)) is not x and not is_constant(x):
        part = small if is_one(small.shape[dim]) else aten.slice(small, dim, start, end)
        return part.expand(with_size(x.shape, dim, end - start))
    return NotImplemented


def _batched(op: Any, x: Tensor, *options: Any, **named: Any) -> Any:
    """pnnx drops a resize to the same size, and with it the name of an input or an output."""
    is_idle = "upsample" in op.__name__ and same_sizes(x.shape, result_shape())
    return x if is_idle and all(scale == 1 for scale in options[-1] or ()) else NotImplemented


SIMPLIFICATIONS: dict[Kind, Any] = {
    Kind.BATCHED: _batched,
    Kind.POINTWISE: _pointwise,
    Kind.BINARY: _binary,
    Kind.RESHAPE: _reshape,
    Kind.PERMUTE: _permute,
    Kind.EXPAND: _expand,
    Kind.REPEAT: _repeat,
    Kind.CONCAT: _concat,
    Kind.PAD: _pad,
    Kind.ALONG_AXES: _along_axes,
}
