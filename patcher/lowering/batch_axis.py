"""The pass that gives every call a batch axis in front, which it leaves alone.

pnnx guesses each tensor's batch axis, and converts a call along that axis into something else.
So a call gets either the real batch axis of the convolution before it, or an added one of size 1.
"""

from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_one
from patcher.lowering.native import Kind
from patcher.lowering.operands import is_constant, made_by, node_of, result_shape, with_rank
from patcher.lowering.operators import Handlers
from patcher.lowering.ranks import MOST_AXES

aten = torch.ops.aten


def _has_batch_axis(x: Tensor) -> bool:
    if x.ndim < 2:
        return False
    if is_one(x.shape[0]):
        return True
    if is_constant(x):
        return False
    node = node_of(x)
    return x.ndim > MOST_AXES if node.op == "placeholder" else node.target != aten.reshape.default


def _lifted(x: Tensor) -> Tensor:
    return with_rank(x, max(x.ndim + 1, 2))


def _pointwise(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    if _has_batch_axis(x):
        return NotImplemented
    source = made_by(x, aten.reshape.default)
    operand = source[0] if source and _has_batch_axis(source[0]) else _lifted(x)
    return op(operand, *args, **options).reshape(x.shape)


def _broadcasting(op: Any, a: Tensor, b: Any) -> Any:
    if not isinstance(b, Tensor):
        return _pointwise(op, a, b)
    rank = max(a.ndim, b.ndim)
    if a.ndim != b.ndim:
        return op(with_rank(a, rank), with_rank(b, rank))
    if _has_batch_axis(a) and _has_batch_axis(b):
        return NotImplemented
    return op(_lifted(a), _lifted(b)).reshape(result_shape())


def _matmul(op: Any, a: Tensor, b: Tensor) -> Any:
    if a.ndim > 2:
        return _broadcasting(op, a, b)
    return op(_lifted(a), _lifted(b)).reshape(result_shape())


def _permute(op: Any, x: Tensor, dims: list[int]) -> Any:
    if _has_batch_axis(x) and dims[0] == 0:
        return NotImplemented
    return op(_lifted(x), [0, *(dim + 1 for dim in dims)]).reshape(result_shape())


def _repeat(op: Any, x: Tensor, times: list[int]) -> Any:
    if _has_batch_axis(x) and times[0] == 1:
        return NotImplemented
    return op(_lifted(x), [1, *times]).reshape(result_shape())


def _concat(op: Any, tensors: list[Tensor], dim: int = 0) -> Any:
    if all(map(_has_batch_axis, tensors)) and dim > 0:
        return NotImplemented
    return op([_lifted(x) for x in tensors], dim + 1).reshape(result_shape())


def _along_axes(op: Any, x: Tensor, dims: Any, *args: Any) -> Any:
    is_single = isinstance(dims, int)
    if _has_batch_axis(x) and 0 not in ([dims] if is_single else dims):
        return NotImplemented
    shifted = dims + 1 if is_single else [dim + 1 for dim in dims]
    return op(_lifted(x), shifted, *args).reshape(result_shape())


def _pad(op: Any, x: Tensor, pad: list[int], *options: Any) -> Any:
    if _has_batch_axis(x) and x.ndim > len(pad) // 2:
        return NotImplemented
    padded = x.shape[x.ndim - len(pad) // 2 :]
    return op(x.reshape(1, -1, *padded), pad, *options).reshape(result_shape())


ADD_BATCH_AXIS: Handlers = {
    Kind.POINTWISE: _pointwise,
    Kind.BINARY: _broadcasting,
    Kind.MATMUL: _matmul,
    Kind.PERMUTE: _permute,
    Kind.REPEAT: _repeat,
    Kind.CONCAT: _concat,
    Kind.ALONG_AXES: _along_axes,
    Kind.PAD: _pad,
}
