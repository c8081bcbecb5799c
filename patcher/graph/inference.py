"""Runs a call on fake tensors, for the shapes and dtypes of its results alone.

With dynamic shapes PyTorch asks sympy a hundred questions about strides for each call, which takes
minutes in a deep network. The commonest calls are therefore worked out here.
"""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import sympy
import torch
from torch import Tensor

from patcher.graph.ir import leaves, map_leaves
from patcher.graph.layouts import remembered
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import Sizes, example_of, expression_of, is_fixed, same_sizes
from patcher.graph.types import TensorType
from patcher.torch_private import OpOverload, schema, storage_key

aten = torch.ops.aten


def infer(sizes: Sizes, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(Tensor, sizes.as_fake, (args, kwargs))
    if args and not kwargs and _keeps_shape(op, *args):
        x, *others = args
        small = sizes.fake(TensorType(tuple(n if is_fixed(n) else 2 for n in x.shape), x.dtype))
        return sizes.fake(TensorType(x.shape, infer(sizes, op, (small, *others), {}).dtype))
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


def _keeps_shape(op: OpOverload, x: Any, *others: Any) -> bool:
    """Whether the call maps one dense tensor of dynamic shape to a new one of that shape."""
    if not isinstance(x, Tensor) or is_fixed(*x.shape):
        return False
    if op is aten.batch_norm.default:
        is_like = is_fixed(x.shape[1])
    else:
        is_alone = not any(isinstance(y, Tensor) for y in leaves(others))
        is_pure = not (schema(op).is_mutable or op.is_view) and len(schema(op).returns) == 1
        is_like = torch.Tag.pointwise in op.tags and is_alone and is_pure
    return is_like and same_sizes(x.stride(), _dense_strides(x.shape))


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
    """For sizes that are divisions, as behind strided layers. None leaves the call to PyTorch."""
    if is_fixed(*x.shape, *shape):
        return None
    old, new = (list(map(expression_of, each)) for each in (x.shape, shape))
    if not any(size.atoms(sympy.Function) for size in old + new):
        return None
    layout = (list(map(example_of, each)) for each in (x.shape, x.stride()))
    sample = torch.empty_strided(*layout, device="meta")
    try:
        result = op(sample, list(map(example_of, shape)))
    except RuntimeError:
        return None
    is_view = storage_key(result) == storage_key(sample)
    ratio, shape = sympy.factor(sympy.Mul(*old) / sympy.Mul(*new)), list(shape)
    if (is_view and not sample.is_contiguous()) or (-1 in new and sympy.denom(ratio) != 1):
        return None
    if -1 in new:
        shape[new.index(-1)] = sizes.size_of(-ratio, result.shape[new.index(-1)])
    elif ratio != 1:
        sizes.note_condition(sympy.Eq(*sympy.fraction(ratio), evaluate=False))
    if is_view:
        return sizes.run_on_fakes(aten.as_strided.default, (x, shape, _dense_strides(shape)), {})
    return sizes.fake(TensorType(tuple(shape), x.dtype))


def _dense_strides(shape: Sequence[Any]) -> list[Any]:
    return list(accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]
