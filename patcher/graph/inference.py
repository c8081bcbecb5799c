"""Runs a call on fake tensors, for the shapes and dtypes of its results alone.

With dynamic shapes PyTorch asks sympy a hundred questions about strides for each call, which takes
minutes in a deep network. The commonest calls are therefore worked out here.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.graph.ir import leaves, map_leaves
from patcher.graph.layouts import remembered
from patcher.graph.operators import named_arguments, per_axis
from patcher.graph.sizes import Sizes, example_of, expression_of, is_fixed, is_one, same_sizes
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.torch_private import (
    OpOverload,
    fake_view,
    fake_with_layout,
    is_plain_fake,
    schema,
    storage_key,
)

aten = torch.ops.aten

_CONVOLUTIONS = {aten.conv1d.default, aten.conv2d.default, aten.conv3d.default}
_RECURRENT = {aten.gru.input, aten.rnn_tanh.input}
_KEEP_SHAPE = {aten.clone.default, aten.cumsum.default, aten.log_softmax.int, aten.softmax.int}


def infer(sizes: Sizes, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(Tensor, sizes.as_fake, (args, kwargs))
    if args and (shape := _new_shape(sizes, op, *args)) and not is_fixed(*shape):
        return _laid_out_as_the_example(sizes, op, args, kwargs, shape)
    if op.overloadpacket.__name__.startswith("fft_"):
        # The norm changes no shape, and its square root would fix a dynamic size.
        args = tuple(None if isinstance(value, str) else value for value in args)
    if op in _RECURRENT and not is_fixed(*args[0].shape):
        return _recurrent(sizes, *args)
    if op.overloadpacket in (aten.squeeze, aten.squeeze_copy):
        _note_unsqueezed(sizes, *args)
    if "pool" in op.__name__ and (result := _pooled_upwards(sizes, op, args, kwargs)) is not None:
        return result
    is_dynamic_view = (
        op in _VIEWS and not kwargs and not is_fixed(*args[0].shape, *leaves(args[1:]))
    )
    if is_dynamic_view and (result := _VIEWS[op](sizes, op, *args)) is not None:
        return result
    if op in _VIEWS and not is_dynamic_view and not kwargs and is_plain_fake(args[0]):
        return remembered(lambda: _fixed_view(op, *args), op, args, kwargs)
    return remembered(lambda: sizes.run_on_fakes(op, args, kwargs), op, args, kwargs)


def _fixed_view(op: OpOverload, x: Tensor, *how: Any) -> Tensor:
    """On a meta tensor, PyTorch works it out in C++."""
    result = op(sample := _sample(x), *map_leaves(SYMBOLIC, example_of, how))
    is_view = storage_key(result) == storage_key(sample)
    layout = result.shape, result.stride(), int(x.storage_offset()) * is_view
    return x if result is sample else fake_with_layout(x, is_view, x.dtype, *layout)


def _laid_out_as_the_example(
    sizes: Sizes, op: OpOverload, args: Any, kwargs: dict[str, Any], shape: Sequence[Any]
) -> Tensor:
    """On the example's sizes, PyTorch checks the call, and finds the dtype and the axes' order."""

    def fixed(x: Tensor) -> Tensor:
        sample = _sample(x)
        return fake_with_layout(x, False, x.dtype, sample.shape, sample.stride(), 0)

    args, kwargs = map_leaves(Tensor, fixed, map_leaves(SYMBOLIC, example_of, (args, kwargs)))
    sample = remembered(lambda: sizes.run_on_fakes(op, args, kwargs), op, args, kwargs)
    memory = sizes.fake(TensorType(tuple(shape), sample.dtype))
    strides = None if sample.is_contiguous() else _strides_like(sample, shape)
    return memory if strides is None else fake_view(memory, shape, strides)


def _strides_like(sample: Tensor, shape: Sequence[Any]) -> list[Any] | None:
    """With the axes in the sample's order. None if that has gaps or overlaps."""
    order = list(range(sample.ndim))
    if not sample.is_contiguous():
        order.sort(key=sample.stride, reverse=True)
    if not sample.permute(order).is_contiguous():
        return None
    strides = _dense_strides([shape[dim] for dim in order])
    return [strides[order.index(dim)] for dim in range(sample.ndim)]


def _new_shape(sizes: Sizes, op: OpOverload, x: Any, *others: Any) -> Sequence[Any] | None:
    """Of a call that makes one new tensor, if it is evident."""
    tensors = [y for y in leaves((x, others)) if isinstance(y, Tensor)]
    if not isinstance(x, Tensor) or all(is_fixed(*y.shape) for y in tensors):
        is_sized = op is aten.upsample_nearest2d.vec and others[0]
        return (*x.shape[:2], *others[0]) if is_sized else None
    if op in _KEEP_SHAPE:
        return x.shape
    if op is aten.linear.default and is_fixed(x.shape[-1], *others[0].shape):
        return (*x.shape[:-1], *others[0].shape[:-1])
    if op is aten.grid_sampler.default:
        grid = others[0].shape
        return (*x.shape[:2], *grid[1:-1]) if same_sizes(x.shape[:1], grid[:1]) else None
    if op in _CONVOLUTIONS and is_fixed(x.shape[1], *others[0].shape) and x.ndim == others[0].ndim:
        return _convolved(x, *others)
    if op is aten.pad.default and not is_fixed(*others[0]):
        pairs = reversed([*zip(others[0][::2], others[0][1::2], strict=True)])
        first = x.ndim - len(others[0]) // 2
        return [*x.shape[:first], *map(_padded, x.shape[first:], map(sum, pairs))]
    if op is aten.layer_norm.default:
        return x.shape if is_fixed(*others[0], *x.shape[x.ndim - len(others[0]) :]) else None
    if op is aten.batch_norm.default:
        return x.shape if is_fixed(x.shape[1]) else None
    is_pure = not (schema(op).is_mutable or op.is_view) and len(schema(op).returns) == 1
    if torch.Tag.pointwise in op.tags and is_pure:
        return _broadcast(sizes, tensors)
    return None


def _padded(size: Any, amount: Any) -> Any:
    """Padding up to a multiple gets a formula with no remainder, or each level would triple it."""

    def is_remainder(part: sympy.Basic) -> bool:
        return "Mod" in type(part).__name__ and part.args[1] == added.args[1]

    added = expression_of(amount)
    if len(added.args) == 2 and added.args[1].is_Integer and is_remainder(added):
        total = (added + expression_of(size)).replace(is_remainder, lambda part: part.args[0])
        if total.is_Integer and total % (step := int(added.args[1])) == 0:
            return (size + step - 1) // step * step
    return size + amount


def _convolved(x: Tensor, weight: Tensor, bias: Any = None, *options: Any) -> list[Any]:
    count, given = x.ndim - 2, [*options, *([1], [0], [1])[len(options) :]]
    settings = [per_axis(values, count) for values in given[:3]]
    rows = zip(x.shape[2:], weight.shape[2:], *settings, strict=True)
    lengths = [(n + (2 * p - d * (k - 1) - 1)) // s + 1 for n, k, s, p, d in rows]
    return [x.shape[0], weight.shape[0], *lengths]


def _broadcast(sizes: Sizes, tensors: Sequence[Tensor]) -> list[Any] | None:
    """PyTorch learns from it that two plain sizes are equal. Over formulas it would labour."""
    shape: list[Any] = []
    for column in zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1):
        size, *others = [n for n in column if not is_one(n)] or [1]
        for other in (other for other in others if not same_sizes([size], [other])):
            pair = expression_of(size), expression_of(other)
            if example_of(size) != example_of(other) or not all(
                n.atoms(sympy.Function) for n in pair
            ):
                return None
            sizes.note_condition(sympy.Eq(*pair, evaluate=False))
        shape.insert(0, size)
    return shape


def _sample(x: Tensor) -> Tensor:
    """Laid out as `x` is for the example."""
    layout = (list(map(example_of, each)) for each in (x.shape, x.stride()))
    return torch.empty_strided(*layout, device="meta")


def _recurrent(sizes: Sizes, x: Tensor, state: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """PyTorch would unroll it, which fixes the length."""
    width = state.shape[-1] * (1 + options[-2])
    return tuple(sizes.fake(TensorType(s, x.dtype)) for s in ((*x.shape[:-1], width), state.shape))


def _note_unsqueezed(sizes: Sizes, x: Tensor, dims: Any = None) -> None:
    """PyTorch takes for granted that a dynamic size is not 1, at which the axis would go."""
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for size in (x.shape[dim] for dim in listed if x.ndim):
        if not is_fixed(size) and example_of(size) > 1:
            sizes.note_condition(sympy.Ge(expression_of(size), 2))


def _pooled_upwards(
    sizes: Sizes, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """With `ceil_mode`, PyTorch's formula drops the last window or not as the example does."""
    given = named_arguments(op, args, kwargs)
    if not given.get("ceil_mode") or is_fixed(*args[0].shape):
        return None
    x, count = args[0], int(op.__name__.partition("pool")[2][0])
    options = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    settings = [per_axis(values, count) for values in (*options, given.get("dilation", 1))]
    lengths = [
        (n + min(2 * p - d * (k - 1) - 1 + s, p) + s - 1) // s
        for n, k, s, p, d in zip(x.shape[-count:], *settings, strict=True)
    ]
    shape = (*x.shape[:-count], *lengths)
    values, places = (sizes.fake(TensorType(shape, dtype)) for dtype in (x.dtype, torch.int64))
    return (values, places) if len(schema(op).returns) == 2 else values


def _reshaped(sizes: Sizes, op: OpOverload, x: Tensor, shape: Sequence[Any]) -> Tensor | None:
    """None leaves the call to PyTorch, which learns from it that two plain sizes are equal."""
    old, new = (list(map(expression_of, each)) for each in (x.shape, shape))
    sample = _sample(x)
    try:
        result = op(sample, list(map(example_of, shape)))
    except RuntimeError:
        return None
    ratio, shape = sympy.Mul(*old) / sympy.Mul(*new), list(shape)
    ratio = ratio if sympy.denom(ratio) == 1 else sympy.factor(ratio)
    if -1 in new and sympy.denom(ratio) == 1:
        shape[new.index(-1)] = sizes.size_of(-ratio, result.shape[new.index(-1)])
    elif -1 in new:  # PyTorch would take a 1 for fixed too, and slowly
        is_one_here = result.shape[place := new.index(-1)] == 1
        return (
            _reshaped(sizes, op, x, [*shape[:place], 1, *shape[place + 1 :]])
            if is_one_here
            else None
        )
    elif ratio != 1 and not any(size.atoms(sympy.Function) for size in old + new):
        return None
    is_view = storage_key(result) == storage_key(sample)
    strides = (is_view and _strides_like(result, shape)) or _kept_strides(x, shape)
    if is_view and strides is None:
        return None
    if -1 not in new and ratio != 1:
        sizes.note_condition(sympy.Eq(*sympy.fraction(ratio), evaluate=False))
    if is_view:
        return fake_view(x, shape, strides)
    return sizes.fake(TensorType(tuple(shape), x.dtype))


def _flattened(sizes: Sizes, op: OpOverload, x: Tensor, first: int = 0, last: int = -1) -> Any:
    start, end = first % x.ndim, last % x.ndim + 1
    shape = [*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]]
    return _reshaped(sizes, aten.reshape.default, x, shape) if end - start > 1 else None


def _permuted(sizes: Sizes, op: OpOverload, x: Tensor, *how: Any) -> Tensor:
    numbered = torch.empty_strided([2] * x.ndim, [*range(x.ndim)], device="meta")
    order = op(numbered, *how).stride()
    return fake_view(x, [x.shape[dim] for dim in order], [x.stride(dim) for dim in order])


def _kept_strides(x: Tensor, shape: Sequence[Any]) -> list[Any] | None:
    """For a view that only adds or drops axes of size 1."""
    kept = [dim for dim, size in enumerate(x.shape) if not is_one(size)]
    if not same_sizes([x.shape[dim] for dim in kept], [n for n in shape if not is_one(n)]):
        return None
    return [1 if is_one(size) else x.stride(kept.pop(0)) for size in shape]


def is_always_dense(x: Tensor) -> bool:
    axes = [dim for dim, size in enumerate(x.shape) if not is_one(size)]
    dense = _dense_strides(x.shape)
    return same_sizes([x.stride(dim) for dim in axes], [dense[dim] for dim in axes])


def _dense_strides(shape: Sequence[Any]) -> list[Any]:
    return list(accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


_VIEWS: dict[OpOverload, Callable[..., Tensor | None]] = {
    aten.flatten.using_ints: _flattened,
    aten.permute.default: _permuted,
    aten.reshape.default: _reshaped,
    aten.transpose.int: _permuted,
    aten.view.default: _reshaped,
}
