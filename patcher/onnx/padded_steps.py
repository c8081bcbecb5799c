"""Runs a step on padded tensors, so that the padding reaches no real element of its results.

An operator that is not here, or that would mix the two, is refused.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, is_one, same_sizes
from patcher.onnx.choices import assume
from patcher.onnx.operators.indexing import from_start
from patcher.onnx.operators.shapes import FAR
from patcher.onnx.padded import Coordinates, Count, Padded, counts_of, filled, padded
from patcher.onnx.steps import Step
from patcher.onnx.values import as_list, as_tensor, from_numbers, has_counts, is_known

Counts = Mapping[int, Count]
Results = tuple[Any, ...]

_LARGEST = torch.finfo(torch.float32).max
_MIXES = "it works along an axis whose size follows the values, which ncnn can only pad"


@dataclass(frozen=True)
class _Call:
    step: Step
    inputs: Sequence[Any]
    compute: Callable[[Sequence[Any]], Results]

    def run(self, *first: Any) -> Results:
        """On whole tensors and their bounds. `first` replaces the first inputs."""
        return self.compute([_whole(x) for x in (*first, *self.inputs[len(first) :])])

    def numbers(self, place: int, attribute: str) -> list[Any] | None:
        """An input that older opsets have as an attribute."""
        given = self.inputs[place] if place < len(self.inputs) else None
        found = self.step.attributes.get(attribute) if given is None else given
        return None if found is None else as_list(found)

    @property
    def axis(self) -> int:
        return self.step.attributes.get("axis", -1) % self.inputs[0].ndim


Handler = Callable[[_Call], Results]
_HANDLERS: dict[str, Handler] = {}


def on_padded(
    step: Step, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Results]
) -> Results | None:
    """None if no size that follows values bears on the step, or if its reader sees to that."""
    if step.reader and step.reader.takes_padded:
        return None
    has_padding = any(isinstance(x, Padded) for x in inputs)
    if not (has_padding or any(map(has_counts, inputs))):
        return None
    handler = _HANDLERS.get(step.operator)
    if has_padding and not handler:
        raise Unsupported("the size of its input follows the values, and it cannot take padding")
    if handler not in (_expand, _filled_shape, _range, _reshape, _slice):  # the rest take no shape
        inputs = [as_tensor(x) if has_counts(x) else x for x in inputs]
        if not has_padding:
            return compute(inputs)
    return handler(_Call(step, inputs, compute)) if handler else None


def _handles(operators: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(operators.split(), handler))
        return handler

    return register


def _whole(x: Any) -> Any:
    if has_counts(x):
        return from_numbers([getattr(n, "bound", n) for n in x.flat]).reshape(x.shape)
    return x.data if isinstance(x, Padded) else x


def _with(results: Results, counts: Counts) -> Results:
    return tuple(padded(x, counts) for x in results)


def _counts_in(shape: Iterable[Any]) -> dict[int, Count]:
    return {axis: size for axis, size in enumerate(shape) if isinstance(size, Count)}


def _broadcast(*shapes: Sequence[Any]) -> Counts:
    """A count that meets another size is assumed to be the same."""
    rank, counts = max(map(len, shapes)), {}
    for back in range(1, rank + 1):
        sizes = [shape[-back] for shape in shapes if len(shape) >= back]
        if first := next((size for size in sizes if isinstance(size, Count)), None):
            counts[rank - back] = first
            for size in sizes:
                if isinstance(size, Count) and size.is_same(first):
                    continue
                if isinstance(size, Count) or not is_one(size):
                    _require(same_sizes([getattr(size, "bound", size)], [first.bound]))
                    assume("two sizes are equal", first.value != getattr(size, "value", size))
    return counts


def _require(is_apart: bool) -> None:
    if not is_apart:
        raise Unsupported(_MIXES)


def _untouched(x: Any, axes: Iterable[int]) -> Counts:
    _require(not counts_of(x).keys() & {axis % x.ndim for axis in axes})
    return counts_of(x)


@_handles(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot "
    "BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu "
    "Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual "
    "Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow RandomNormalLike RandomUniformLike "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan "
    "Tanh ThresholdedRelu Where Xor activation"
)
def _pointwise(call: _Call) -> Results:
    inputs = [_fitted(x, call.inputs) for x in call.inputs]
    return _with(call.run(*inputs), _broadcast(*(x.shape for x in inputs if x is not None)))


def _fitted(x: Any, others: Sequence[Any]) -> Any:
    """A mask as long as the longest sequence of a batch, say, meets the sequences themselves."""
    for axis, count in counts_of(x).items():
        back = x.ndim - axis
        sizes = [other.shape[-back] for other in others if other is not None and other.ndim >= back]
        for size in [n for n in sizes if not (isinstance(n, Count) or is_one(n))][:1]:
            _require(count.bound >= size)
            assume("two sizes are equal", count.value != size)
            rest = {other: n for other, n in x.counts.items() if other != axis}
            x = padded(x.data.narrow(axis, 0, size), rest)
    return x


@_handles("CastLike")
def _like_first(call: _Call) -> Results:
    return _with(call.run(), counts_of(call.inputs[0]))


@_handles("Expand")
def _expand(call: _Call) -> Results:
    x, shape = as_tensor(call.inputs[0]), as_list(call.inputs[1])
    return _with(call.run(x), _broadcast(x.shape, shape))


@_handles("ConstantOfShape")
def _filled_shape(call: _Call) -> Results:
    return _with(call.run(), _counts_in(as_list(call.inputs[0])))


@_handles("Range")
def _range(call: _Call) -> Results:
    start, limit, delta = call.inputs
    if not (is_known(start, delta) and start == 0 and delta == 1):
        return call.compute([as_tensor(x) for x in call.inputs])
    count = limit.item()
    return (Padded(torch.arange(count.bound).to(start.dtype), {0: count}),)


@_handles("Transpose")
def _transpose(call: _Call) -> Results:
    (x,) = call.inputs
    order = call.step.attributes.get("perm") or reversed(range(x.ndim))
    return (replace(x, data=call.run()[0], counts=_counts_in(x.shape[axis] for axis in order)),)


@_handles("Unsqueeze")
def _unsqueeze(call: _Call) -> Results:
    (y,), sizes = call.run(), iter(call.inputs[0].shape)
    added = {axis % y.ndim for axis in call.numbers(1, "axes") or ()}
    return (padded(y, _counts_in(1 if axis in added else next(sizes) for axis in range(y.ndim))),)


@_handles("Squeeze")
def _squeeze(call: _Call) -> Results:
    x = call.inputs[0]
    ones = [axis for axis, n in enumerate(x.shape) if not isinstance(n, Count) and is_one(n)]
    gone = {axis % x.ndim for axis in call.numbers(1, "axes") or ones}
    _untouched(x, gone)
    kept = [size for axis, size in enumerate(x.shape) if axis not in gone]
    return (padded(x.data.squeeze(sorted(gone)), _counts_in(kept)),)


@_handles("Reshape Flatten")
def _reshape(call: _Call) -> Results:
    """A padded axis may merge with those after it, or give them back."""
    x = as_tensor(call.inputs[0])
    sizes = as_list(call.inputs[1]) if len(call.inputs) > 1 else []
    asked = _counts_in(sizes)
    inferred = [n for n, size in enumerate(sizes) if n not in asked and is_fixed(size) and size < 0]
    (y,), counts = call.run(x), {}
    for axis, count in counts_of(x).items():
        outer, inner = math.prod(x.data.shape[:axis]), math.prod(x.data.shape[axis + 1 :])
        fitting = [n for n in range(y.ndim) if same_sizes([math.prod(y.shape[:n])], [outer])]
        if is_one(count.bound):  # it would fit any axis of size 1
            fitting = [n for n in fitting if n in asked or n in inferred] or fitting
        places = [n for n in fitting if n in asked] or fitting[-1:]
        _require(bool(places))
        place = places[0]
        if place in asked:
            counts[place] = asked[place]
        elif same_sizes([y.shape[place]], [count.bound]):
            counts[place] = count
        else:
            elements = count.value * inner
            counts[place] = Count(elements // math.prod(y.shape[place + 1 :]), y.shape[place])
        is_free = len(call.inputs) == 1 or place in asked
        _require(is_free or sizes[place] in (0, -1))
    _require(asked.keys() <= counts.keys() and len(counts) == len(counts_of(x)))
    return (padded(y, counts),)


@_handles("Slice")
def _slice(call: _Call) -> Results:
    x = as_tensor(call.inputs[0])
    starts, ends = call.numbers(1, "starts") or [], call.numbers(2, "ends") or []
    axes, steps = call.numbers(3, "axes"), call.numbers(4, "steps")
    (y,), counts = call.run(x), dict(counts_of(x))
    for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = (axes[n] if axes else n) % x.ndim
        _require(not isinstance(start, Count))
        if axis not in counts and not isinstance(end, Count):
            continue
        _require(is_fixed(start) and start >= 0 and (not steps or steps[n] == 1))
        size = x.shape[axis]
        if isinstance(end, Count):
            if start == 0 and isinstance(size, Count) and size.is_same(end):
                continue
            last = end.value.clamp(max=getattr(size, "value", size))
        elif start == 0 and is_fixed(end) and end >= FAR - 1:
            continue
        else:
            last = size.value + end if end < 0 else size.value.clamp(max=min(end, size.bound))
        counts[axis] = Count((last - start).clamp(min=0), y.shape[axis])
    return (padded(y, counts),)


@_handles("Concat")
def _concat(call: _Call) -> Results:
    parts, axis = call.inputs, call.axis
    others = _broadcast(*([*x.shape[:axis], 1, *x.shape[axis + 1 :]] for x in parts))
    (y,) = call.run()
    if not any(axis in counts_of(x) for x in parts):
        return (padded(y, others),)
    # Each place of the result skips the padding of the parts that end before it.
    places = sources = torch.arange(y.shape[axis])
    total = torch.tensor(0)
    for size in (x.shape[axis] for x in parts):
        total = total + getattr(size, "value", size)
        if isinstance(size, Count):
            sources = sources + (places >= total) * (size.bound - size.value)
    y = y.index_select(axis, sources.clamp(max=y.shape[axis] - 1))
    return (Padded(y, {**others, axis: Count(total, y.shape[axis])}),)


@_handles("Split ArgMax ArgMin TopK")
def _along_an_axis(call: _Call) -> Results:
    x = call.inputs[0]
    counts = _untouched(x, [call.axis])
    return _with(call.run(), _reduced(counts, [call.axis], call.step.attributes.get("keepdims", 1)))


@_handles("LayerNormalization RMSNormalization")
def _from_an_axis_on(call: _Call) -> Results:
    return _with(call.run(), _untouched(call.inputs[0], range(call.axis, call.inputs[0].ndim)))


@_handles("Softmax LogSoftmax")
def _softmax(call: _Call) -> Results:
    x, reader = call.inputs[0], call.step.reader
    axes = range(call.axis, x.ndim) if reader and reader.until < 13 else [call.axis]
    return _with(call.run(x.filled(-_LARGEST, axes)), x.counts)


@_handles("CumSum")
def _running_sum(call: _Call) -> Results:
    x, axis = call.inputs
    return _with(call.run(x.filled(0, [int(axis) % x.ndim])), x.counts)


@_handles("Tile")
def _tile(call: _Call) -> Results:
    x, repeats = call.inputs
    return _with(call.run(), _untouched(x, [n for n, k in enumerate(as_list(repeats)) if k != 1]))


@_handles("Pad")
def _pad(call: _Call) -> Results:
    x, pads = call.inputs[0], call.numbers(1, "pads") or []
    axes = call.numbers(3, "axes") or list(range(x.ndim))
    changed = [axes[n % len(axes)] for n, amount in enumerate(pads) if amount != 0]
    return _with(call.run(), _untouched(x, changed))


def _reduced(counts: Counts, axes: Sequence[int], keep: int) -> Counts:
    left = {axis: count for axis, count in counts.items() if axis not in axes}
    return left if keep else {a - sum(n < a for n in axes): count for a, count in left.items()}


@_handles("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare")
def _reduction(call: _Call) -> Results:
    x, options, operator = call.inputs[0], call.step.attributes, call.step.operator
    every = [] if options.get("noop_with_empty_axes") else range(x.ndim)
    axes = [axis % x.ndim for axis in call.numbers(1, "axes") or every]
    counts = [x.counts[axis] for axis in axes if axis in x.counts]
    filler: Any = operator == "ReduceProd"
    if counts and operator in ("ReduceMax", "ReduceMin"):  # any real element will do: the first
        filler = x.data
        for axis in x.counts.keys() & axes:
            filler = filler.narrow(axis, 0, 1)
        is_real = Padded(torch.ones_like(x.data, dtype=torch.bool), x.counts).filled(False, axes)
        assume(
            "there is something to take the extreme of",
            torch.stack([count.value for count in counts]) == 0,
        )
        (y,) = call.run(torch.where(is_real, x.data, filler))
    else:
        (y,) = call.run(x.filled(filler, axes))
    for count in counts if operator == "ReduceMean" else ():
        _require(y.is_floating_point())
        y = y * count.bound / count.value.clamp(min=1)
    return (padded(y, _reduced(x.counts, axes, options["keepdims"])),)


@_handles("MatMul linear")
def _product(call: _Call) -> Results:
    a, b = call.inputs[:2]
    if call.step.operator == "linear":
        return _with(call.run(), _untouched(a, [-1]))
    _require(min(a.ndim, b.ndim) > 1)
    _broadcast(a.shape[-1:], b.shape[-2:-1])
    counts = _broadcast([*a.shape[:-1], 1], [*b.shape[:-2], 1, b.shape[-1]])
    return _with(call.run(filled(a, 0, [a.ndim - 1]), filled(b, 0, [b.ndim - 2])), counts)


@_handles(
    "AveragePool BatchNormalization Gemm GlobalAveragePool GlobalMaxPool GroupNormalization "
    "InstanceNormalization MaxPool"
)
def _for_each_item(call: _Call) -> Results:
    x, *others = call.inputs
    _require(not (any(map(counts_of, others)) or call.step.attributes.get("transA")))
    mixed = [1] if call.step.operator == "BatchNormalization" else range(1, x.ndim)
    return _with(call.run(), _untouched(x, mixed))


@_handles("RoiAlign")
def _for_each_region(call: _Call) -> Results:
    x, regions, images = call.inputs
    _require(not counts_of(x))
    return _with(call.run(x, filled(regions), filled(images)), _untouched(regions, [1]))


@_handles("Conv ConvTranspose")
def _convolution(call: _Call) -> Results:
    """Zeros stand for the file's own padding."""
    x, options = call.inputs[0], call.step.attributes
    _require(not any(map(counts_of, call.inputs[1:])) and not options.get("output_shape"))
    counts = dict(_untouched(x, [1]))
    spatial = [axis for axis in counts if axis > 1]
    (y,) = call.run(x.filled(0, spatial if math.prod(call.inputs[1].shape[2:]) > 1 else []))
    for axis in spatial:
        count, stride = counts[axis], (options.get("strides") or [1] * x.ndim)[axis - 2]
        if call.step.operator == "ConvTranspose":
            value = y.shape[axis] - (count.bound - count.value) * stride
        elif stride == 1 and same_sizes([count.bound], [y.shape[axis]]):
            continue
        else:
            _require(stride == 1 or not options["auto_pad"].startswith("SAME"))
            value = _windows(count, y.shape[axis], stride, _reach(call, axis))
        counts[axis] = Count(value, y.shape[axis])
    return (Padded(y, counts),)


def _reach(call: _Call, axis: int) -> int:
    """A window's span, less the padding on both sides."""
    options, weight = call.step.attributes, call.inputs[1]
    dilation = (options.get("dilations") or [1] * weight.ndim)[axis - 2]
    pads = (options.get("pads") or [])[axis - 2 :: weight.ndim - 2]
    return (weight.shape[axis] - 1) * dilation + 1 - sum(pads)


def _windows(count: Count, bound: Any, stride: int, reach: int) -> Tensor:
    return ((count.value - reach) // stride + 1).clamp(0, bound)


def _indices(places: Any, size: Any) -> Any:
    """Padding may hold any number, and a negative index counts from the real end."""
    places = filled(places)
    return from_start(as_tensor(places), size.value) if isinstance(size, Count) else places


@_handles("Gather")
def _gather(call: _Call) -> Results:
    (x, places), axis = call.inputs, call.axis
    shape = [*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]]
    return _with(call.run(as_tensor(x), _indices(places, x.shape[axis])), _counts_in(shape))


@_handles("GatherElements")
def _gather_elements(call: _Call) -> Results:
    x, places = call.inputs
    return _with(call.run(x, _indices(places, x.shape[call.axis])), counts_of(places))


def _coordinates(x: Any, places: Any) -> Tensor:
    _untouched(places, [-1])
    sizes = x.shape[: places.shape[-1]]
    if not _counts_in(sizes):
        return filled(places)
    columns = zip(filled(places).unbind(-1), sizes, strict=True)
    return torch.stack([_indices(column, size) for column, size in columns], -1)


def _is_masking(x: Any, places: Any) -> bool:
    """Whether it is `x[mask]`, as exporters write it."""
    if not (isinstance(places, Coordinates) and 0 in places.counts):
        return False
    return same_sizes(_whole(x).shape[: places.mask.ndim], places.mask.shape)


@_handles("GatherND")
def _gather_nd(call: _Call) -> Results:
    x, places = call.inputs
    _require(not call.step.attributes.get("batch_dims"))
    shape = [*places.shape[:-1], *x.shape[places.shape[-1] :]]
    if _is_masking(x, places):
        rows = _whole(x).flatten(0, places.mask.ndim - 1)
        return (Padded(rows.index_select(0, places.places), _counts_in(shape)),)
    return _with(call.run(x, _coordinates(x, places)), _counts_in(shape))


@_handles("ScatterND")
def _scatter_nd(call: _Call) -> Results:
    x, places, updates, *grid = call.inputs
    if grid and all(_is_its_range(x, places, axis) for axis in counts_of(places)):
        return _with(call.run(), counts_of(x))
    whole, depth = _whole(x), places.shape[-1]
    rows = whole.flatten(0, depth - 1)
    if _is_masking(x, places) and call.step.attributes.get("reduction", "none") == "none":
        mask, new = places.mask.reshape(-1, *[1] * (rows.ndim - 1)), _whole(updates)
        turns = (places.mask.flatten().cumsum(0) - 1).clamp(min=0).clamp(max=new.shape[0] - 1)
        y = torch.where(mask, new.index_select(0, turns), rows)
        return (padded(y.reshape(whole.shape), counts_of(x)),)
    flat: Any = 0
    for column, size in zip(_coordinates(x, places).unbind(-1), whole.shape, strict=False):
        flat = flat * size + from_start(column, size)
    # The padding of the indices writes to a spare row.
    is_real = filled(padded(torch.ones_like(flat), counts_of(places)))
    flat = flat * is_real + (1 - is_real) * rows.shape[0]
    (y,) = call.compute([torch.cat([rows, rows[:1]]), flat[..., None], filled(updates)])
    return (padded(y[:-1].reshape(whole.shape), counts_of(x)),)


def _is_its_range(x: Any, places: Padded, axis: int) -> bool:
    return axis in counts_of(x) and x.counts[axis].is_same(places.counts[axis])
