"""The table of what pnnx converts correctly, and for which arguments.

Rules bring every other call to these forms. Axes are counted from the front, sizes are spelt
out, and reductions keep their axes, so that the later passes have few cases.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from patcher.graph.marks import landmark
from patcher.graph.sizes import is_empty, is_fixed, is_one
from patcher.graph.types import SYMBOLIC
from patcher.lowering.operands import is_constant
from patcher.lowering.own_operators import recurrent, relabel
from patcher.lowering.special_values import holds_infinity, is_unsafe_divisor, may_meet_pole

aten = torch.ops.aten


class Kind(Enum):
    """How an operator treats axes, which is all that the rank and batch passes need to know."""

    POINTWISE = auto()
    BINARY = auto()
    RESHAPE = auto()
    PERMUTE = auto()
    EXPAND = auto()
    REPEAT = auto()
    CONCAT = auto()
    ALONG_AXES = auto()  # the second argument is an axis or a list of axes
    PAD = auto()
    MATMUL = auto()
    ROWS = auto()  # works on each vector along the last axis
    EMBEDDING = auto()
    BATCHED = auto()  # has a batch axis by definition


@dataclass(frozen=True)
class Native:
    kind: Kind
    accepts: Callable[..., bool]
    limits: str = ""


def is_plain_number(value: Any) -> bool:
    """Whether pnnx can write `value` as a layer's parameter. An infinite one crashes it."""
    return not isinstance(value, (*SYMBOLIC, complex)) and math.isfinite(value)


def _plain_operand(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return is_plain_number(x) and not isinstance(x, bool)
    return not is_constant(x) or x.numel() > 1 or bool(x.isfinite())


def _always(*args: Any, **options: Any) -> bool:
    return True


def _plain_numbers(x: Tensor, *numbers: Any) -> bool:
    return all(number is None or is_plain_number(number) for number in numbers)


def _arithmetic(a: Any, b: Any, **options: Any) -> bool:
    if options or not isinstance(a, Tensor) or not (_plain_operand(a) and _plain_operand(b)):
        return False
    return a.dtype != torch.bool and getattr(b, "dtype", None) != torch.bool


def _sizes_given(x: Tensor, shape: list[int], **options: Any) -> bool:
    return not any(is_fixed(size) and size < 0 for size in shape)


def _from_front(x: Tensor, dims: Any = None, *rest: Any, **options: Any) -> bool:
    listed = [dims] if isinstance(dims, int) else dims
    return x.ndim > 0 and bool(listed) and min(listed) >= 0 and not rest and not options


def _reduction(x: Tensor, dims: Any = None, keepdim: bool = False, **options: Any) -> bool:
    return keepdim and _from_front(x, dims, **options)


def _extreme(x: Tensor, *args: Any) -> bool:
    return _reduction(x, *args) and not holds_infinity(x)


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> bool:
    return (
        start is not None
        and end is not None
        and dim >= 0
        and step == 1
        and 0 <= start < end <= x.shape[dim]
    )


def _concat(tensors: list[Tensor], dim: int = 0) -> bool:
    return dim >= 0 and not any(is_empty(x.shape) for x in tensors)


def _pad(x: Tensor, pad: list[int], mode: str = "constant", value: Any = None) -> bool:
    if not is_fixed(*pad) or min(pad) < 0:
        return False
    if mode == "constant":
        return len(pad) <= 6 and is_plain_number(value or 0)
    return mode in ("reflect", "replicate") and len(pad) <= 4 and value is None


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> bool:
    spelt_out = all(len(o) == x.ndim - 2 for o in options if isinstance(o, list))
    return x.ndim == weight.ndim and spelt_out and is_constant(weight, bias, options)


def _is_pool(x: Tensor, kernel: list[int], *lists: list[int]) -> bool:
    spelt_out = all(len(values) == len(kernel) for values in lists)
    return x.ndim == len(kernel) + 2 and spelt_out and is_fixed(*kernel)


def _max_pool(
    x: Tensor,
    kernel: list[int],
    stride: Any = (),
    padding: Any = None,
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> bool:
    padding = padding or [0] * len(kernel)
    if not _is_pool(x, kernel, stride, padding) or max(dilation) > 1:
        return False
    # PyTorch drops a last window that would start in the padding, and ncnn keeps it.
    sizes = zip(x.shape[2:], kernel, stride, padding, strict=True)
    return not ceil_mode or all(
        k >= s + p or (is_fixed(n) and -((k - n - 2 * p) // s) * s < n + p) for n, k, s, p in sizes
    )


def _avg_pool(
    x: Tensor,
    kernel: list[int],
    stride: Any = (),
    padding: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> bool:
    padding = padding or [0] * len(kernel)
    if ceil_mode and (count_include_pad or not _max_pool(x, kernel, stride, padding, [1], True)):
        return False
    return _is_pool(x, kernel, stride, padding) and divisor is None


def _resize(least: int) -> Callable[..., bool]:
    def accepts(x: Tensor, size: Any, *options: Any) -> bool:
        scales = options[-1]
        whole = size is not None or all(float(scale).is_integer() for scale in scales)
        if len(options) == 2 and options[0] and size and any(map(is_one, size)):
            return False  # with aligned corners, ncnn divides by the size less one
        return whole and all(n >= least for n in x.shape[2:])

    return accepts


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **kw: Any) -> bool:
    if rest or not all(x.ndim == 4 and is_one(x.shape[0]) for x in (q, k, v)):
        return False
    if k.shape[1] != v.shape[1] or k.shape[1] > q.shape[1] or not is_fixed(kw.get("scale")):
        return False
    return kw.get("scale") != 0 and (
        mask is None
        or (
            mask.is_floating_point()
            and mask.ndim == 4
            and is_one(mask.shape[0])
            and mask.shape[2:] == (q.shape[2], k.shape[2])
        )
    )


def _has_constants(count: int, ranks: range) -> Callable[..., bool]:
    def accepts(x: Tensor, *args: Any) -> bool:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        return x.ndim in ranks and len(tensors) == count and is_constant(args)

    return accepts


def _entries(ops: str, kind: Kind, accepts: Callable[..., bool], limits: str = "") -> dict:
    names = [(*name.split("."), "default")[:2] for name in ops.split()]
    native = Native(kind, accepts, limits)
    return {getattr(getattr(aten, packet), overload): native for packet, overload in names}


_ANY_RANK = range(65)
_FINITE = "finite parameters"
_WEIGHTS = "constant weights"
_NO_ZEROS = "bounds that rule out zero"

NATIVE: dict[Any, Native] = {
    relabel: Native(Kind.POINTWISE, _always),
    landmark: Native(Kind.ROWS, _always),
    recurrent: Native(Kind.BATCHED, _always),
    **_entries(
        "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor gelu hardsigmoid "
        "hardswish mish neg relu round selu sigmoid sign silu sin sinh sqrt square tan tanh trunc",
        Kind.POINTWISE,
        _always,
    ),
    **_entries("log log10 rsqrt", Kind.POINTWISE, lambda x: not may_meet_pole(x), _NO_ZEROS),
    **_entries("log1p", Kind.POINTWISE, lambda x: not may_meet_pole(x, -1), "bounds above -1"),
    **_entries("reciprocal", Kind.POINTWISE, lambda x: not is_unsafe_divisor(x), _NO_ZEROS),
    **_entries(
        "div.Tensor",
        Kind.BINARY,
        lambda a, b, **options: _arithmetic(a, b, **options) and not is_unsafe_divisor(b),
        f"a divisor with {_NO_ZEROS}",
    ),
    **_entries("clamp hardtanh leaky_relu", Kind.POINTWISE, _plain_numbers, _FINITE),
    **_entries("celu", Kind.POINTWISE, lambda x, alpha=1: alpha > 0, "alpha above 0"),
    **_entries("elu", Kind.POINTWISE, lambda x, alpha=1, *scales: not scales, "no scales"),
    **_entries(
        "rsub.Scalar",
        Kind.POINTWISE,
        lambda x, number, alpha=1: alpha == 1 and _arithmetic(x, number),
        _FINITE,
    ),
    **_entries(
        "add.Tensor sub.Tensor mul.Tensor maximum minimum atan2",
        Kind.BINARY,
        _arithmetic,
        "no alpha, bool or infinite scalar",
    ),
    **_entries("reshape", Kind.RESHAPE, _sizes_given),
    **_entries("permute", Kind.PERMUTE, lambda x, dims: min(dims, default=0) >= 0),
    **_entries(
        "expand", Kind.EXPAND, lambda x, shape, **_: x.ndim == len(shape) and _sizes_given(x, shape)
    ),
    **_entries("repeat", Kind.REPEAT, lambda x, times: x.ndim == len(times) and is_fixed(*times)),
    **_entries("cat", Kind.CONCAT, _concat, "no empty tensor"),
    **_entries("slice.Tensor", Kind.ALONG_AXES, _slice, "step 1, not empty"),
    **_entries("cumsum flip softmax.int", Kind.ALONG_AXES, _from_front),
    **_entries("amax amin", Kind.ALONG_AXES, _extreme, "no infinity from a mask"),
    **_entries("mean.dim prod.dim_int sum.dim_IntList", Kind.ALONG_AXES, _reduction),
    **_entries("pad", Kind.PAD, _pad, "constant on 3 axes, reflect or replicate on 2; no cropping"),
    **_entries("matmul", Kind.MATMUL, lambda a, b: a.ndim == b.ndim >= 2),
    **_entries(
        "linear",
        Kind.ROWS,
        lambda x, weight, bias=None: (
            weight.ndim == 2
            and is_constant(weight, bias)
            and (bias is None or bias.shape == weight.shape[:1])
        ),
        _WEIGHTS,
    ),
    **_entries(
        "layer_norm",
        Kind.ROWS,
        lambda x, shape, *rest: (
            len(shape) == 1
            and not is_one(shape[0])
            and _has_constants(2, _ANY_RANK)(x, shape, *rest)
        ),
        f"the last axis, longer than 1, {_WEIGHTS}",
    ),
    **_entries(
        "rms_norm",
        Kind.ROWS,
        lambda x, shape, *rest: (
            len(shape) == 1 and len(rest) == 2 and _has_constants(1, _ANY_RANK)(x, shape, *rest)
        ),
        f"the last axis, {_WEIGHTS}",
    ),
    **_entries(
        "embedding",
        Kind.EMBEDDING,
        lambda table, ids, *options: not options and is_constant(table),
        "a constant table, and ids that are an input",
    ),
    **_entries(
        "scaled_dot_product_attention",
        Kind.BATCHED,
        _attention,
        "batch 1, not causal, a float mask with every row",
    ),
    **_entries(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
        Kind.BATCHED,
        _convolution,
        _WEIGHTS,
    ),
    **_entries(
        "batch_norm",
        Kind.BATCHED,
        lambda x, *rest: not rest[4] and _has_constants(4, range(2, 6))(x, *rest),
        "stored statistics",
    ),
    **_entries("group_norm", Kind.BATCHED, _has_constants(2, range(3, 6)), _WEIGHTS),
    **_entries(
        "prelu",
        Kind.BATCHED,
        lambda x, slopes: slopes.numel() > 1 and _has_constants(1, range(2, 5))(x, slopes),
        _WEIGHTS,
    ),
    **_entries("max_pool1d max_pool2d max_pool3d", Kind.BATCHED, _max_pool, "no dilation"),
    **_entries("avg_pool1d avg_pool2d avg_pool3d", Kind.BATCHED, _avg_pool, "no divisor"),
    **_entries(
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", Kind.BATCHED, _is_pool
    ),
    **_entries("upsample_nearest2d.vec", Kind.BATCHED, _resize(1), "a size or a whole factor"),
    **_entries("upsample_bilinear2d.vec", Kind.BATCHED, _resize(2), "a size or a whole factor"),
    **_entries("upsample_bicubic2d.vec", Kind.BATCHED, _resize(4), "a size or a whole factor"),
    **_entries(
        "pixel_shuffle pixel_unshuffle im2col",
        Kind.BATCHED,
        lambda x, *options: x.ndim == 4 and is_constant(options),
    ),
    **_entries("col2im", Kind.BATCHED, lambda x, *options: x.ndim == 3 and is_constant(options)),
    **_entries(
        "grid_sampler",
        Kind.BATCHED,
        lambda x, grid, *_: is_one(x.shape[0]) or not (is_constant(x) or is_constant(grid)),
    ),
}
