"""ONNX operators in PyTorch. Parameters have ONNX's names, so an input may also be an attribute."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_fixed
from patcher.scans.selective import selective_scan

_FAR = 1 << 31  # beyond this, a slice's bound means the end


def as_tensor(x: Tensor | np.ndarray) -> Tensor:
    if isinstance(x, Tensor):
        return x
    is_flags = x.size and all(isinstance(item, bool | np.bool_) for item in x.flat)
    return torch.tensor(x.tolist(), dtype=torch.bool if is_flags else torch.int64)


def _list(x: Any) -> Any:
    return x.tolist() if isinstance(x, Tensor | np.ndarray) else None if x is None else list(x)


def _dtype(to: int) -> torch.dtype:
    kind = ir.DataType(to)
    return torch.float32 if kind.is_floating_point() else getattr(torch, kind.numpy().name)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not (axes := _list(axes)) and noop_with_empty_axes:
            return x
        return function(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))

    return run


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    sizes = enumerate(_list(shape))
    return x.reshape([x.shape[i] if is_fixed(n) and n == 0 else n for i, n in sizes])


def _expand(x: Any, shape: Any) -> Tensor:
    return as_tensor(x).expand(torch.broadcast_shapes(x.shape, _list(shape)))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_list(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _list(axes)), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    bounds = list(zip(_list(starts), _list(ends), strict=True))
    axes, steps = _list(axes) or range(len(bounds)), _list(steps) or [1] * len(bounds)
    for (start, end), axis, step in zip(bounds, axes, steps, strict=True):
        if step < 0:
            x, start, end = x.flip(axis), -1 - start, -1 - end
        start, end = (None if is_fixed(n) and abs(n) >= _FAR else n for n in (start, end))
        x = torch.ops.aten.slice(x, axis, start, end, abs(step))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(_list(split), axis)


def _gather(x: Tensor, places: Tensor, axis: int = 0) -> Tensor:
    if x.ndim == 2 and axis == 0 and x.is_floating_point() and places.ndim > 1:
        return F.embedding(places, x)
    return x[(slice(None),) * (axis % x.ndim) + (places.long(),)]


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    pads = _list(pads)
    listed = [axis % x.ndim for axis in _list(axes) or range(x.ndim)]
    sides = {axis: (pads[i], pads[i + len(listed)]) for i, axis in enumerate(listed)}
    amounts = [n for axis in reversed(range(x.ndim)) for n in sides.get(axis, (0, 0))]
    while len(amounts) > 2 and is_fixed(*amounts[-2:]) and not any(amounts[-2:]):
        del amounts[-2:]
    if mode == "constant":
        return F.pad(x, amounts, value=float(0 if value is None else value))
    return F.pad(x, amounts, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _window(x: Tensor, kernel: Any, options: dict[str, Any]) -> tuple[list[int], ...]:
    """The strides, the dilations, and the padding before and after."""
    count = x.ndim - 2
    strides, dilations = (list(options.get(k, [1] * count)) for k in ("strides", "dilations"))
    pads = list(options.get("pads", [0] * 2 * count))
    if (mode := options.get("auto_pad", "")).startswith("SAME"):
        sizes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        totals = [max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in sizes]
        halves = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = operator.add(*(halves if mode == "SAME_UPPER" else halves[::-1]))
    return strides, dilations, pads[:count], pads[count:]


def _evenly(x: Tensor, before: list[int], after: list[int], value: float) -> tuple[Tensor, Any]:
    """PyTorch's layers pad both sides alike, so other padding is done first."""
    if before == after:
        return x, before
    return _pad(x, [0, 0, *before, 0, 0, *after], value), 0


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    strides, dilations, before, after = _window(x, weight.shape[2:], options)
    x, padding = _evenly(x, before, after, 0)
    function = getattr(F, f"conv{x.ndim - 2}d")
    return function(x, weight, bias, strides, padding, dilations, options.get("group", 1))


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    strides, dilations, before, after = _window(x, weight.shape[2:], options)
    extra, groups = options.get("output_padding", 0), options.get("group", 1)
    padding = list(map(min, before, after))
    function = getattr(F, f"conv_transpose{x.ndim - 2}d")
    y = function(x, weight, bias, strides, padding, extra, groups, dilations)
    left = [[p - n for p, n in zip(padding, side, strict=True)] for side in (before, after)]
    return y if before == after else _pad(y, [0, 0, *left[0], 0, 0, *left[1]])


def _max_pool(x: Tensor, kernel_shape: Any, ceil_mode: int = 0, **options: Any) -> Tensor:
    strides, dilations, before, after = _window(x, kernel_shape, options)
    x, padding = _evenly(x, before, after, torch.finfo(torch.float32).min)
    function = getattr(F, f"max_pool{x.ndim - 2}d")
    return function(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any
) -> Tensor:
    strides, _, before, after = _window(x, kernel_shape, options)

    def pooled(x: Tensor) -> Tensor:
        x, padding = _evenly(x, before, after, 0)
        function = getattr(F, f"avg_pool{x.ndim - 2}d")
        return function(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))

    counts_padding = count_include_pad or before == after
    return pooled(x) if counts_padding else pooled(x) / pooled(torch.ones_like(x[:1, :1]))


def _resize(
    x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **options: Any
) -> Tensor:
    mode, grid = options.get("mode", "nearest"), options.get("coordinate_transformation_mode")
    size = (_list(sizes) or [])[2 - x.ndim :] or None
    factors = None if size else _list(roi if scales is None else scales)[2 - x.ndim :]
    if mode == "nearest":
        return F.interpolate(x, size, factors, mode if grid == "asymmetric" else "nearest-exact")
    return F.interpolate(
        x, size, factors, ("", "bi", "tri")[x.ndim - 3] + mode, grid == "align_corners"
    )


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: Any) -> Tensor:
    a, b = (x.T if options.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    if c is None:
        return a @ b * options.get("alpha", 1)
    return torch.addmm(c, a, b, beta=options.get("beta", 1), alpha=options.get("alpha", 1))


def _layer_norm(
    x: Tensor, gain: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], gain, bias, epsilon)


def _batch_norm(x: Tensor, *tensors: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    gain, bias, mean, variance = tensors
    return F.batch_norm(x, mean, variance, gain, bias, eps=epsilon)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _constant_of_shape(shape: Any, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(_list(shape))


def _scan(*operands: Any, delta_softplus: int = 1, out_float: int = 0) -> Tensor:
    u, delta, A, B, C, *optional = operands
    D, bias = (*optional, None, None)[:2]
    return selective_scan(u, delta, A, B, C, D, None, bias, bool(delta_softplus))


def _spatial(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x, list(range(2, x.ndim)), True)


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal "
    "Relu Round Selu Sigmoid Sign Sin Sinh Sqrt Tan Tanh Add Sub Mul MatMul Where"
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor,
    "Not": torch.logical_not, "Equal": torch.eq, "Less": torch.lt, "LessOrEqual": torch.le,
    "Greater": torch.gt, "GreaterOrEqual": torch.ge, "Div": _divide, "Pow": torch.pow,
    "Mod": lambda a, b, fmod=0: (torch.fmod if fmod else torch.remainder)(a, b),
    "Max": lambda *xs: reduce(torch.maximum, xs), "Min": lambda *xs: reduce(torch.minimum, xs),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Clip": lambda x, min=None, max=None: x.clamp(min, max),
    "Cast": lambda x, to, **_: x.to(_dtype(to)), "CastLike": lambda x, like: x.to(like.dtype),
    "Identity": lambda x: x, "Dropout": lambda x, *_, **__: x,
    "Constant": lambda **given: torch.as_tensor(*given.values()),
    "ConstantOfShape": _constant_of_shape,
    "Range": lambda *bounds: torch.arange(*map(_list, bounds)),

    "Softplus": F.softplus, "Softsign": F.softsign, "HardSwish": F.hardswish, "Mish": F.mish,
    "Gelu": F.gelu, "Elu": F.elu, "Celu": F.celu,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slopes: x.relu() + slopes * x.clamp(max=0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),

    "ReduceSum": _reduction(torch.sum), "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax), "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceL1": _reduction(partial(torch.linalg.vector_norm, ord=1)),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "ArgMin": lambda x, axis=0, keepdims=1, **_: x.argmin(axis, bool(keepdims)),
    "TopK": lambda x, k, axis=-1, largest=1, **_: x.topk(int(k), axis, bool(largest)),
    "CumSum": lambda x, axis: x.cumsum(int(axis)),

    "Reshape": _reshape, "Expand": _expand, "Unsqueeze": _unsqueeze, "Slice": _slice,
    "Split": _split, "Gather": _gather, "Pad": _pad, "DepthToSpace": _depth_to_space,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_list(axes)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Tile": lambda x, times: x.repeat(_list(times)),
    "GatherElements": lambda x, places, axis=0: x.gather(axis, places % x.shape[axis]),
    "ScatterND": lambda x, places, values: x.index_put(places.unbind(-1), values),
    "Trilu": lambda x, k=0, upper=1: (x.triu if upper else x.tril)(int(k)),

    "Conv": _convolution, "ConvTranspose": _transposed, "MaxPool": _max_pool,
    "AveragePool": _average_pool, "Resize": _resize, "GridSample": _grid_sample, "Gemm": _gemm,
    "GlobalAveragePool": _spatial(torch.mean), "GlobalMaxPool": _spatial(torch.amax),
    "BatchNormalization": _batch_norm, "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: F.group_norm(
        x, x.shape[1], gain, bias, epsilon
    ),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "SelectiveScan": _scan,
}  # fmt: skip
