"""Sequences and optional values, which are Python's lists and None."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from patcher.onnx.operators.registry import reads
from patcher.onnx.values import as_list, as_number, as_tensor, known


@reads("SequenceEmpty", no_effect=["dtype"])
@reads("SequenceConstruct")
def construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@reads("SequenceAt")
def item_at(items: Sequence[Tensor], position: int) -> Tensor:
    return items[position]


@reads("SequenceInsert")
def insert(items: Sequence[Tensor], x: Tensor, position: int | None = None) -> list[Tensor]:
    return [*items, x] if position is None else [*items[:position], x, *items[position:]]


@reads("SequenceErase")
def erase(items: Sequence[Tensor], position: int = -1) -> list[Tensor]:
    return [x for index, x in enumerate(items) if index != position % len(items)]


@reads("SequenceLength")
def length(items: Sequence[Tensor]) -> Tensor:
    return known(torch.tensor(len(items)))


@reads("SequenceMap")
def map_over(*inputs: Any, body: Callable[..., tuple[Any, ...]]) -> Any:
    turns = range(len(inputs[0]))
    results = [body(*(x[i] if isinstance(x, list) else x for x in inputs)) for i in turns]
    return tuple([as_tensor(x) for x in items] for items in zip(*results, strict=True))


@reads("SplitToSequence")
def split(x: Tensor, sizes: Any = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(as_list(sizes) if sizes.ndim else as_number(sizes), axis))


@reads("ConcatFromSequence")
def join(items: Sequence[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(list(items), axis)


@reads("Optional", no_effect=["type"])
@reads("OptionalGetElement")
def optional(x: Any = None) -> Any:
    return x


@reads("OptionalHasElement")
def has_element(x: Any = None) -> Tensor:
    return known(torch.tensor(x is not None))
