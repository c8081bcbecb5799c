"""Runs a call on padded tensors, so that the padding reaches no real element of its results."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from patcher.counts.padded import Counts, Padded
from patcher.errors import Unsupported
from patcher.graph.claims import assume
from patcher.graph.intervals import EXACT
from patcher.graph.ir import leaves, map_leaves
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import expression_of, is_fixed
from patcher.graph.types import SYMBOLIC
from patcher.torch_private import OpOverload, schema


@dataclass(frozen=True)
class Call:
    """Each tensor among its arguments is `Padded`, if only along no axis."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: Any  # of its results, as the model sees them
    counts: Counts

    def __getitem__(self, name: str) -> Any:
        return named_arguments(self.op, self.args, self.kwargs).get(name)

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    def run(self, *first: Any) -> Any:
        """On whole tensors and bounds. `first` replaces the first arguments."""
        args, kwargs = map_leaves(
            Padded, lambda x: x.data, ((*first, *self.args[len(first) :]), self.kwargs)
        )
        args, kwargs = map_leaves(SYMBOLIC, self.counts.bound, (args, kwargs))
        return self.op(*args, **kwargs)


Step = Callable[[Call], Any]
_STEPS: dict[str, Step] = {}


def step_for(op: OpOverload) -> Step | None:
    return _pointwise if torch.Tag.pointwise in op.tags else _STEPS.get(op.overloadpacket.__name__)


def _handles(names: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        _STEPS.update(dict.fromkeys(names.split(), step))
        return step

    return register


def _require_apart(x: Padded, axes: Iterable[int]) -> None:
    if x.among(axes):
        raise Unsupported("it works along an axis whose size follows the values")


def _lowest(x: Padded) -> Any:
    return -math.inf if x.data.is_floating_point() else -EXACT if x.data.dtype.is_signed else 0


def _highest(x: Padded) -> Any:
    dtype = x.data.dtype
    return (
        math.inf
        if dtype.is_floating_point
        else dtype == torch.bool or min(EXACT, torch.iinfo(dtype).max)
    )


def _at_least(x: Padded, axis: int, size: Any) -> None:
    """Where PyTorch would raise."""
    if x.among([axis]) and x.counts.least(expression_of(x.shape[axis]) - expression_of(size)) < 0:
        assume(x.length(axis) >= x.counts.real(size), "enough elements are selected")


@_handles(
    "__and__ __or__ __xor__ _to_copy alias alpha_dropout broadcast_tensors broadcast_to clip clone "
    "contiguous copy cumprod cumsum detach dropout empty empty_like expand expand_as fill "
    "floor_divide full full_like greater less lift_fresh mT masked_fill moveaxis movedim new_empty "
    "new_full new_ones new_zeros numpy_T ones ones_like permute prelu rand rand_like randn "
    "randn_like rsub scalar_tensor stack swapaxes t to transpose tril triu type_as unsqueeze where "
    "zero zeros zeros_like"
)
def _pointwise(call: Call) -> Any:
    """No element meets a later one, and a count that is an operand is its real value."""
    kinds = (str(argument.type) for argument in schema(call.op).arguments)
    numbers = [
        call.counts.bear_on(x) and ("number" in kind or kind == "Tensor")
        for x, kind in zip(call.args, kinds, strict=False)
    ]
    if not any(numbers):
        return call.run()
    args = [
        call.counts.real(x) if is_number else x
        for x, is_number in zip(call.args, numbers, strict=True)
    ]
    if call.name.endswith(("full", "full_like", "scalar_tensor")):
        return args[numbers.index(True)].expand([*map(call.counts.bound, call.types.shape)])
    return call.op.overloadpacket(*map_leaves(Padded, lambda x: x.data, args), **call.kwargs)


@_handles("arange")
def _range(call: Call) -> Tensor:
    if call.counts.bear_on(start := call["start"] or 0):
        steps = torch.arange(call.counts.bound(call.types.shape[0]))
        return steps * call.counts.real(call["step"] or 1) + call.counts.real(start)
    return call.run()


@_handles("_unsafe_view flatten ravel reshape reshape_as squeeze unflatten view view_as")
def _reshape(call: Call) -> Tensor:
    """A padded axis may merge with those after it. Any other change moves the padding."""
    x, counts, shape = call.args[0], call.counts, call.types.shape
    bounds = [*map(counts.bound, shape)]

    def before_padding(sizes: Sequence[Any]) -> set[Any]:
        axes = (axis for axis, size in enumerate(sizes) if counts.bear_on(size))
        return {expression_of(math.prod(sizes[:axis])).expand() for axis in axes}

    if before_padding(x.shape) == before_padding(shape):
        return x.data.reshape(bounds)
    flat = source = torch.tensor(0)
    for size, bound in zip(shape, bounds, strict=True):
        flat = flat[..., None] * counts.real(size) + torch.arange(bound)
    for axis in reversed(range(x.ndim)):
        length = x.length(axis).clamp(min=1) if axis in x.axes else x.shape[axis]
        source = source + flat % length * math.prod(x.data.shape[axis + 1 :])
        flat = flat // length
    return x.data.flatten()[source]


def _part(x: Padded, axis: int, start: Any, length: Any, step: int = 1) -> Tensor:
    bound, last = x.counts.bound(length), x.data.shape[axis] - 1
    if not x.counts.bear_on(start) and step == 1:
        return x.data.narrow(axis, start, bound)
    places = torch.arange(bound) * step + x.counts.real(start)
    return x.data.index_select(axis, places.clamp(min=0).clamp(max=last))


def _from_start(x: Padded, axis: int, place: Any) -> Any:
    return place + x.shape[axis] if is_fixed(place) and place < 0 else place


@_handles("narrow slice")
def _slice(call: Call) -> Tensor:
    x, axis = call.args[0], call["dim"]
    if not (x.among([axis]) or any(map(call.counts.bear_on, call.args[1:]))):
        return call.run()
    start = _from_start(x, axis, call["start"] or 0)
    return _part(x, axis, start, call.types.shape[axis], call["step"] or 1)


@_handles("select")
def _select(call: Call) -> Tensor:
    x, axis, place = call.args
    if is_fixed(place):
        _at_least(x, axis, max(place + 1, -place))
    return _part(x, axis, _from_start(x, axis, place), 1).squeeze(axis)


@_handles("split_with_sizes")
def _split(call: Call) -> list[Tensor]:
    x, lengths = call.args[:2]
    parts = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return [_part(x, call["dim"], start, length) for start, length in parts]


@_handles("cat concat concatenate")
def _concat(call: Call) -> Tensor:
    """Each place of the result skips the padding of the parts that end before it."""
    axis, y, total = call["dim"], call.run(), 0
    places = sources = torch.arange(y.shape[axis])
    for x in (x for x in call.args[0][:-1] if x.ndim == y.ndim):
        total = total + x.length(axis)
        if x.among([axis]):
            sources = sources + (places >= total) * (x.data.shape[axis] - x.length(axis))
    return y if sources is places else y.index_select(axis, sources.clamp(max=y.shape[axis] - 1))


@_handles("flip")
def _flip(call: Call) -> Tensor:
    x, axes = call.args
    y = x.data.flip([axis for axis in axes if not x.among([axis])])
    for axis in x.among(axes):
        y = y.index_select(axis, (x.length(axis) - 1 - torch.arange(y.shape[axis])).clamp(min=0))
    return y


@_handles("constant_pad_nd pad")
def _pad(call: Call) -> Tensor:
    x, amounts = call.args[:2]
    changed = [-1 - place // 2 for place, n in enumerate(amounts) if not is_fixed(n) or n]
    if any(map(call.counts.bear_on, amounts[::2])):
        raise Unsupported("the padding in front follows the values")
    if call["mode"] not in (None, "constant"):
        _require_apart(x, changed)
    return call.run(x.filled(call["value"] or 0, changed))


@_handles("repeat")
def _repeat(call: Call) -> Tensor:
    x, times = call.args
    again = [axis for axis in range(-x.ndim, 0) if not is_fixed(times[axis]) or times[axis] > 1]
    _require_apart(x, again)
    return call.run()


def _axes(call: Call) -> list[int]:
    given = call["dims"] if call["dim"] is None else call["dim"]
    return list(range(call.args[0].ndim) if given in (None, []) else leaves(given))


@_handles("chunk glu roll split unbind")
def _along_whole_axes(call: Call) -> Any:
    _require_apart(call.args[0], _axes(call))
    return call.run()


@_handles("all any count_nonzero prod sum")
def _total(call: Call) -> Tensor:
    return call.run(call.args[0].filled(call.name in ("all", "prod"), _axes(call)))


@_handles("mean")
def _mean(call: Call) -> Tensor:
    x, axes = call.args[0], _axes(call)
    shares = (x.length(axis) / x.data.shape[axis] for axis in x.among(axes))
    return call.run(x.filled(0, axes)) / math.prod(shares)


@_handles("std var")
def _spread(call: Call) -> Tensor:
    x, axes = call.args[0], _axes(call)
    count = math.prod(x.length(axis % x.ndim) for axis in axes)
    centred = x.data - x.filled(0, axes).sum(axes, keepdim=True) / count
    squares = Padded(centred.square(), x.shape, x.counts).filled(0, axes)
    given = next((n for n in (call["correction"], call["unbiased"]) if n is not None), 1)
    degrees = torch.as_tensor(count - +given).clamp(min=0)
    variance = squares.sum(axes, keepdim=bool(call["keepdim"])) / degrees
    return variance.sqrt() if call.name == "std" else variance


@_handles("log_softmax logsumexp softmax")
def _softmax(call: Call) -> Tensor:
    return call.run(call.args[0].filled(-math.inf, _axes(call)))


@_handles("amax amin argmax argmin argsort max min sort topk")
def _ordering(call: Call) -> Any:
    if call["other"] is not None:
        return call.run()
    x, axes = call.args[0], _axes(call)
    if call["dim"] is None and call.name.startswith("arg"):
        _require_apart(x, axes[1:])
    for axis in () if "sort" in call.name else axes:
        _at_least(x, axis, 1 if call["k"] is None else call["k"])
    takes_largest = "max" in call.name or call["largest"] or call["descending"]
    return call.run(x.filled(_lowest(x) if takes_largest else _highest(x), axes))


@_handles("bmm matmul mm")
def _product(call: Call) -> Tensor:
    a, b = call.args
    return call.run(a.filled(0, [-1]), b.filled(0, [-min(b.ndim, 2)]))


@_handles("linear")
def _linear(call: Call) -> Tensor:
    return call.run(*(x.filled(0, [-1]) for x in call.args[:2]))


@_handles("layer_norm rms_norm")
def _row_norm(call: Call) -> Tensor:
    _require_apart(call.args[0], range(-len(call.args[1]), 0))
    return call.run()


@_handles("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(call: Call) -> Tensor:
    """Zeros stand for the model's own padding."""
    x, weight = call.args[:2]
    spatial = range(2 - weight.ndim, 0)
    _require_apart(weight, range(weight.ndim))
    return call.run(x.filled(0, spatial if math.prod(weight.shape[2:]) > 1 else []))


@_handles(
    "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d group_norm instance_norm "
    "max_pool1d max_pool2d pixel_shuffle upsample_bilinear2d upsample_nearest1d upsample_nearest2d"
)
def _for_each_item(call: Call) -> Tensor:
    _require_apart(call.args[0], range(1, call.args[0].ndim))
    return call.run()


@_handles("batch_norm")
def _batch_norm(call: Call) -> Tensor:
    _require_apart(call.args[0], range(call.args[0].ndim) if call["training"] else [1])
    return call.run()


@_handles("grid_sampler")
def _sample(call: Call) -> Tensor:
    x, grid = call.args[:2]
    _require_apart(x, range(1, x.ndim))
    return call.run(x, grid.filled())


@_handles("roi_align")
def _regions(call: Call) -> Tensor:
    x, regions = call.args[:2]
    _require_apart(x, range(x.ndim))
    return call.run(x, regions.filled())


@_handles("embedding")
def _embedding(call: Call) -> Tensor:
    return call.run(call.args[0], call.args[1].filled())


@_handles("one_hot")
def _one_hot(call: Call) -> Tensor:
    return call.run(call.args[0].filled())


@_handles("gather index_select")
def _gather(call: Call) -> Tensor:
    x, axis, places = call.args[:3]
    return call.run(x, axis, places.filled())


def _index_into(x: Padded, axis: int, places: Padded | None, filler: Any = 0) -> Tensor | None:
    """A negative index counts from the real end."""
    if places is None:
        return None
    if not places.data.dtype.is_signed:  # a mask
        return places.filled(False)
    index = places.filled(filler)
    return index + (index < 0) * x.length(axis) if axis in x.axes else index


@_handles("index")
def _index(call: Call) -> Tensor:
    x, indices = call.args
    return call.run(x, [_index_into(x, axis, places) for axis, places in enumerate(indices)])


def _with_spare(x: Tensor, axis: int, write: Callable[[Tensor], Tensor]) -> Tensor:
    """The padding of the indices writes to one more place, which is then dropped."""
    return write(torch.cat([x, x.narrow(axis, 0, 1)], axis)).narrow(axis, 0, x.shape[axis])


@_handles("index_put")
def _index_put(call: Call) -> Tensor:
    x, indices = call.args[:2]
    spared = next((axis for axis, places in enumerate(indices) if places and places.axes), None)
    whole = [_index_into(x, axis, places) for axis, places in enumerate(indices)]
    if spared is None or (index := whole[spared]) is None or not index.dtype.is_signed:
        return call.run(x, whole)
    size = x.data.shape[spared]
    whole[spared] = Padded(index + (index < 0) * size, indices[spared].shape, x.counts).filled(size)
    return _with_spare(x.data, spared, lambda wider: call.run(wider, whole))


@_handles("index_add index_copy index_fill scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Tensor:
    x, axis, places = call.args[:3]
    index = places.filled(x.data.shape[axis])
    return _with_spare(x.data, axis, lambda wider: call.run(wider, axis, index))


@_handles("select_scatter slice_scatter")
def _write_part(call: Call) -> Tensor:
    x, values, axis = *call.args[:2], call["dim"]
    if not (x.among([axis]) or any(map(call.counts.bear_on, call.args[2:]))):
        return call.run()
    if call["index"] is not None:
        start, length, new = call["index"], 1, values.data.unsqueeze(axis)
    else:
        start, length, new = call["start"] or 0, values.length(axis), values.data
    if call["step"] not in (None, 1):
        raise Unsupported("it steps along an axis whose size follows the values")
    places = torch.arange(x.data.shape[axis]) - call.counts.real(_from_start(x, axis, start))
    is_new = ((places >= 0) & (places < length)).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    moved = new.index_select(axis, places.clamp(min=0).clamp(max=new.shape[axis] - 1))
    return torch.where(is_new, moved, x.data)
