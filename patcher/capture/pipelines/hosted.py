"""Says which calls the host runs, and works out the shapes of their results.

These are the calls whose sizes follow values, those at a place that a loop or a value sets, and
those that only move what the host has made.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from patcher.graph.ir import leaves, map_leaves
from patcher.graph.operators import masks_among, named_arguments
from patcher.graph.sizes import is_fixed, is_one
from patcher.graph.types import TensorType
from patcher.torch_private import OpOverload

if TYPE_CHECKING:
    from patcher.capture.pipelines.recorder import PipelineRecorder as Recorder

aten = torch.ops.aten

_VAST, _MOST_PAIRS = 1 << 60, 1 << 22
_RULES: dict[str, Callable[..., Any]] = {}


def hosted_result(recorder: "Recorder", op: OpOverload, args: Any, kwargs: Any) -> Any:
    """None for a call that stays in a graph."""
    if not (rule := _RULES.get(op.overloadpacket.__name__)):
        return None
    given = named_arguments(op, args, kwargs)

    def record(types: Any = None) -> Any:
        return recorder.on_host(op, args, kwargs, types or _inferred(recorder, op, args, kwargs))

    return rule(recorder, op, given, record)


def _handles(names: str) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _inferred(recorder: "Recorder", op: OpOverload, args: Any, kwargs: Any) -> Any:
    return map_leaves(Tensor, TensorType.of, recorder.execute(op, args, kwargs))


def _with_axis(x: Tensor, axis: int, *sizes: Any) -> TensorType:
    axis %= x.ndim
    return TensorType((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), x.dtype)


def is_hosted_place(recorder: "Recorder", x: Tensor, start: Any) -> bool:
    return _moves(recorder, start) or _is_selection(recorder, x)


def _moves(recorder: "Recorder", place: Any) -> bool:
    """Inside a network, a number that was read before any loop is mostly a length."""
    return recorder.bears(recorder.of_rounds if recorder.builder.scope else recorder.numbers, place)


def _is_selection(recorder: "Recorder", x: Tensor) -> bool:
    return recorder.bears(recorder.counts, x.shape) and recorder.is_from_host(x)


@_handles("slice")
def _slice(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, axis, *bounds = (given[name] for name in ("self", "dim", "start", "end", "step"))
    is_whole = is_fixed(*bounds) and len(range(_VAST)[slice(*bounds)]) == _VAST
    if is_whole or not is_hosted_place(recorder, x, bounds[0]):
        return x if is_whole and recorder.is_from_host(x) else None
    if is_fixed(x.shape[axis], *bounds):
        return record()
    return record(_with_axis(x, axis, recorder.length_of(x.shape[axis], *bounds)))


@_handles("alias")
def _alias(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    return given["self"] if recorder.is_from_host(given["self"]) else None


@_handles("narrow")
def _narrow(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, start = given["self"], given["start"]
    if isinstance(start, Tensor) or not _moves(recorder, start) or start < 0:
        return None
    args = x, given["dim"], start, start + given["length"]
    return recorder.on_host(aten.slice.Tensor, args, {}, _with_axis(x, args[1], given["length"]))


@_handles("select")
def _select(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    is_hosted = is_hosted_place(recorder, x := given["self"], given["index"])
    return record(_with_axis(x, given["dim"])) if is_hosted else None


@_handles("slice_scatter select_scatter")
def _put(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    is_hosted = _moves(recorder, [given.get("start"), given.get("index")])
    return record(TensorType.of(given["self"])) if is_hosted else None


@_handles("index")
def _index(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, indices = given["self"], given["indices"]
    if not (masks := [*filter(recorder.varies, masks_among(indices))]):
        return record() if _picks_a_count(recorder, x, *indices) else None

    def spelt_out(index: Any) -> list[Any]:
        if not any(index is mask for mask in masks):
            return [index]
        places = TensorType((recorder.count_of(index),), torch.int64)
        return [recorder.sizes.fake(places)] * index.ndim

    places = [each for index in indices for each in spelt_out(index)]
    return record(_inferred(recorder, op, (x, places), {}))


@_handles("index_select")
def _index_select(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, index = given["self"], given["index"]
    return record() if index.ndim and _picks_a_count(recorder, x, index) else None


def _picks_a_count(recorder: "Recorder", x: Tensor, *indices: Any) -> bool:
    """A lookup in a table of weights stays in its graph."""
    tensors = (each for each in (x, *indices) if each is not None)
    return recorder.varies(x) and any(_is_selection(recorder, each) for each in tensors)


@_handles("index_put")
def _index_put(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    shapes = [x.shape for x in (given["values"], *given["indices"]) if x is not None]
    is_masked = recorder.varies(masks_among(given["indices"])) and not all(map(is_one, shapes[0]))
    places = max((x.numel() for x in given["indices"] if x is not None), key=recorder.true)
    is_long = _is_too_long(recorder, places, given["self"].shape[0])
    is_hosted = (
        is_masked
        or recorder.bears(recorder.counts, shapes)
        or (is_long and not masks_among(given["indices"]))
    )
    return record(TensorType.of(given["self"])) if is_hosted else None


@_handles("masked_select")
def _masked_select(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    with recorder:
        x, mask = torch.broadcast_tensors(given["self"], given["mask"])
        return aten.index(x, [mask])


@_handles("nonzero argwhere")
def _nonzero(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x = given["self"]
    result = TensorType((recorder.count_of(x), x.ndim), torch.int64)
    return recorder.on_host(aten.nonzero.default, (x,), {}, result)


@_handles("nonzero_numpy where")
def _coordinates(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    if len(given) > 1:
        return None
    with recorder:
        places = next(iter(given.values())).nonzero()
        return [places.select(1, axis) for axis in range(places.shape[1])]


def _is_too_long(recorder: "Recorder", *sizes: Any) -> bool:
    """For a graph, which would compare all pairs along these two sizes."""
    is_open = not any(map(is_fixed, sizes)) or recorder.bears(recorder.counts, sizes)
    return is_open or math.prod(map(recorder.true, sizes)) > _MOST_PAIRS


@_handles("searchsorted")
def _search(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    rows, x = given["sorted_sequence"], given["self"]
    is_plain = rows.ndim == 1 and isinstance(x, Tensor) and not (given["side"] or given["sorter"])
    return record() if is_plain and _is_too_long(recorder, rows.shape[0], x.numel()) else None


@_handles("scatter scatter_add index_add index_copy")
def _scatter(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    """As the `index_put` that it is."""
    x, index, values = given["self"], given["index"], given.get("src", given.get("source"))
    if values is None or given.get("reduce") or not (x.ndim and index.ndim):
        return None
    if not _is_too_long(recorder, x.shape[axis := given["dim"] % x.ndim], index.numel()):
        return None
    with recorder:
        if "source" in given:
            indices, values = [*[None] * axis, index], values * given.get("alpha", 1)
        else:
            shapes = ([-1, *[1] * (x.ndim - 1 - n)] for n in range(x.ndim))
            indices = [torch.arange(n).view(s) for n, s in zip(index.shape, shapes, strict=True)]
            indices[axis], values = index, values[(*map(slice, index.shape),)]
    args = x, indices, values, op.overloadpacket.__name__.endswith("add")
    return recorder.on_host(aten.index_put.default, args, {}, TensorType.of(x))


@_handles("sort topk")
def _sort(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, axis = given["self"], given["dim"]
    if not (x.ndim and _is_too_long(recorder, x.shape[axis], given.get("k", x.shape[axis]))):
        return None
    values = _with_axis(x, axis, given.get("k", x.shape[axis]))
    return record([values, TensorType(values.shape, torch.int64)])


@_handles("argsort")
def _argsort(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    if not ((x := given["self"]).ndim and _is_too_long(recorder, *[x.shape[given["dim"]]] * 2)):
        return None
    with recorder:
        return x.sort(stable=True, dim=given["dim"], descending=given["descending"]).indices


def _sized_by_running(
    recorder: "Recorder", op: OpOverload, args: Any, types: Callable[[Any], Any], axis: int = 0
) -> Any:
    """`types` gives those of the results, for the size of the first one along this axis."""
    real = next(leaves(recorder.for_real(op, args, {})))
    count = recorder.new_count(real.shape[axis])
    results = recorder.on_host(op, args, {}, types(recorder.as_size(count)))
    recorder.define([count], "size", recorder.latest_result(), axis)
    return results


@_handles("repeat_interleave")
def _repeat(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    if not (isinstance(times := given["repeats"], Tensor) and recorder.varies(times)):
        return None
    with recorder:
        x, axis = given["self"] if "self" in given else torch.arange(len(times)), given.get("dim")
        x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    repeat = aten.repeat_interleave.self_Tensor
    return _sized_by_running(
        recorder, repeat, (x, times, axis), lambda n: _with_axis(x, axis, n), axis
    )


@_handles("_unique2 unique_consecutive")
def _unique(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    x, is_sorted = given["self"], "sorted" in given
    if given.get("dim") is not None and x.ndim > 1:
        return None

    def types(count: Any) -> list[TensorType]:
        places = (TensorType(shape, torch.int64) for shape in (tuple(x.shape), (count,)))
        return [TensorType((count,), x.dtype), *places]

    return _sized_by_running(recorder, op, (x, *[True] * (2 + is_sorted)), types)


@_handles("bincount nms")
def _listed(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    dtype = torch.int64 if given.get("weights") is None else given["weights"].dtype
    return _sized_by_running(recorder, op, (*given.values(),), lambda n: TensorType((n,), dtype))


@_handles("cat concat concatenate stack")
def _join(recorder: "Recorder", op: OpOverload, given: Any, record: Any) -> Any:
    """Of the results of a loop's rounds, however many they are."""
    parts: Sequence[Tensor] = given["tensors"]
    rounds = defaultdict(set)
    for node in filter(None, map(recorder.tracked_node, parts)):
        for loop, number in set(node.meta["rounds"]) - set(recorder.builder.rounds):
            rounds[loop].add(number)
    open_loops = dict(recorder.builder.rounds)
    if not any(len(numbers) > 1 for loop, numbers in rounds.items() if loop not in open_loops):
        return None
    samples = [
        torch.empty([*map(recorder.true, x.shape)], dtype=x.dtype, device="meta") for x in parts
    ]
    sample, like = op(samples, given["dim"]), [*max(parts, key=lambda x: x.ndim).shape]
    axis = given["dim"] % sample.ndim
    like[axis : axis + (op.overloadpacket is not aten.stack)] = [None]
    new = {
        place: recorder.new_count(sample.shape[place])
        for place, size in enumerate(like)
        if size is None or recorder.bears(recorder.counts | recorder.numbers, size)
    }
    result = record(
        TensorType(tuple(new.get(n, size) for n, size in enumerate(like)), sample.dtype)
    )
    for place, size in new.items():
        recorder.define([size], "size", result, place)
    return result
