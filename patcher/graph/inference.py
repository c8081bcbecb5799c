"""Runs a call on fake tensors, for the shapes and dtypes of its results alone.

With dynamic shapes PyTorch asks sympy a hundred questions about strides for each call, which takes
minutes in a deep network. The commonest calls are therefore worked out here.
"""

import operator
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.graph.ir import leaves, map_leaves
from patcher.graph.layouts import remembered
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import Sizes, example_of, expression_of, is_fixed, is_one, same_sizes
from patcher.graph.types import TensorType
from patcher.torch_private import OpOverload, fake_view, schema, storage_key

aten = torch.ops.aten

# These give a dense result whatever the strides of their operand.
_ALONG_AN_AXIS = {aten.cumsum.default, aten.log_softmax.int, aten.softmax.int}


def infer(sizes: Sizes, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(Tensor, sizes.as_fake, (args, kwargs))
    if args and not kwargs and (shape := _dense_shape(op, *args)) and not is_fixed(*shape):
        small = map_leaves(Tensor, lambda x: _small(sizes, x), map_leaves(torch.SymInt, _two, args))
        return sizes.fake(TensorType(tuple(shape), infer(sizes, op, small, {}).dtype))
    if op.overloadpacket.__name__.startswith("fft_"):
        # The norm changes no shape, and its square root would fix a dynamic size.
        args = tuple(None if isinstance(value, str) else value for value in args)
    if op.overloadpacket in (aten.squeeze, aten.squeeze_copy):
        _note_unsqueezed(sizes, *args)
    if "pool" in op.__name__ and (result := _pooled_upwards(sizes, op, args, kwargs)) is not None:
        return result
    is_reshape = op in (aten.reshape.default, aten.view.default)
    if is_reshape and (result := _reshaped(sizes, op, *args)) is not None:
        return result
    return remembered(lambda: sizes.run_on_fakes(op, args, kwargs), op, args, kwargs)


def _two(size: Any) -> int:
    return example_of(size) if is_fixed(size) else 2


def _small(sizes: Sizes, x: Tensor) -> Tensor:
    """A stand-in of fixed shape, on which PyTorch checks the call and finds the dtype."""
    return sizes.fake(TensorType(tuple(map(_two, x.shape)), x.dtype))


def _dense_shape(op: OpOverload, x: Any, *others: Any) -> Sequence[Any] | None:
    """Of a call that makes one new dense tensor, if it is evident and needs no condition."""
    tensors = [y for y in leaves((x, others)) if isinstance(y, Tensor)]
    if not isinstance(x, Tensor) or all(is_fixed(*y.shape) for y in tensors):
        is_sized = op is aten.upsample_nearest2d.vec and others[0]
        return (*x.shape[:2], *others[0]) if is_sized and x.is_contiguous() else None
    if op in _ALONG_AN_AXIS:
        return x.shape
    if op is aten.grid_sampler.default:
        grid = others[0].shape
        return (*x.shape[:2], *grid[1:-1]) if same_sizes(x.shape[:1], grid[:1]) else None
    if op is aten.batch_norm.default:
        return x.shape if is_fixed(x.shape[1]) and _sample(x).is_contiguous() else None
    is_pure = not (schema(op).is_mutable or op.is_view) and len(schema(op).returns) == 1
    if torch.Tag.pointwise in op.tags and is_pure:
        return _broadcast(tensors) if all(_sample(y).is_contiguous() for y in tensors) else None
    return None


def _broadcast(tensors: Sequence[Tensor]) -> list[Any] | None:
    shape: list[Any] = []
    for column in zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1):
        size, *others = [n for n in column if not is_one(n)] or [1]
        if not same_sizes([size] * len(others), others):
            return None
        shape.insert(0, size)
    return shape


def _sample(x: Tensor) -> Tensor:
    """Laid out as `x` is for the example."""
    layout = (list(map(example_of, each)) for each in (x.shape, x.stride()))
    return torch.empty_strided(*layout, device="meta")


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
    per_axis = [
        ([*leaves(values)] * count)[:count] for values in (*options, given.get("dilation", 1))
    ]
    lengths = [
        (n + min(2 * p - d * (k - 1) - 1 + s, p) + s - 1) // s
        for n, k, s, p, d in zip(x.shape[-count:], *per_axis, strict=True)
    ]
    shape = (*x.shape[:-count], *lengths)
    values, places = (sizes.fake(TensorType(shape, dtype)) for dtype in (x.dtype, torch.int64))
    return (values, places) if len(schema(op).returns) == 2 else values


def _reshaped(sizes: Sizes, op: OpOverload, x: Tensor, shape: Sequence[Any]) -> Tensor | None:
    """None leaves the call to PyTorch, which learns from it that two plain sizes are equal."""
    if is_fixed(*x.shape, *shape):
        return None
    old, new = (list(map(expression_of, each)) for each in (x.shape, shape))
    sample = _sample(x)
    try:
        result = op(sample, list(map(example_of, shape)))
    except RuntimeError:
        return None
    ratio, shape = sympy.Mul(*old) / sympy.Mul(*new), list(shape)
    ratio = ratio if sympy.denom(ratio) == 1 else sympy.factor(ratio)
    if -1 in new:
        if sympy.denom(ratio) != 1:
            return None
        shape[new.index(-1)] = sizes.size_of(-ratio, result.shape[new.index(-1)])
    elif ratio != 1 and not any(size.atoms(sympy.Function) for size in old + new):
        return None
    is_view = storage_key(result) == storage_key(sample)
    strides = _dense_strides(shape) if sample.is_contiguous() else _kept_strides(x, shape)
    if is_view and strides is None:
        return None
    if -1 not in new and ratio != 1:
        sizes.note_condition(sympy.Eq(*sympy.fraction(ratio), evaluate=False))
    if is_view:
        return fake_view(x, shape, strides)
    return sizes.fake(TensorType(tuple(shape), x.dtype))


def _kept_strides(x: Tensor, shape: Sequence[Any]) -> list[Any] | None:
    """For a view that only adds or drops axes of size 1."""
    kept = [dim for dim, size in enumerate(x.shape) if not is_one(size)]
    if not same_sizes([x.shape[dim] for dim in kept], [n for n in shape if not is_one(n)]):
        return None
    return [1 if is_one(size) else x.stride(kept.pop(0)) for size in shape]


def _dense_strides(shape: Sequence[Any]) -> list[Any]:
    return list(accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]
