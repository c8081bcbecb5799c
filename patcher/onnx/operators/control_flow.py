"""Branches and loops, which run in Python. A body is a function from inputs to outputs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import as_tensor, known

Body = Callable[..., tuple[Any, ...]]

_MOST_TURNS = 10_000  # each is written out
_LIMITS = f"a count that is fixed, and at most {_MOST_TURNS:,}"


@reads("If", limits="on an input's values, only the example's branch")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> Any:
    return then_branch() if condition else else_branch()


def _require_fixed(turns: Any) -> None:
    if not is_fixed(turns):
        raise Unsupported("ncnn has no loops, and its count follows a dynamic size: fix that size")


def _stacked(turns: Sequence[Sequence[Any]]) -> list[Tensor]:
    return [torch.stack([as_tensor(x) for x in parts]) for parts in zip(*turns, strict=True)]


@reads("Loop", limits=_LIMITS)
def loop(most: int | None = None, go_on: Any = None, *state: Any, body: Body) -> Any:
    _require_fixed(most)
    is_counted, collected = go_on is None, []
    go_on = known(torch.tensor(True)) if is_counted else go_on
    for turn in count() if most is None else range(most):
        if not (is_counted or go_on):
            break
        if turn == _MOST_TURNS:
            raise Unsupported(f"ncnn has no loops, and it takes more than {_MOST_TURNS:,} turns")
        go_on, *results = body(known(torch.tensor(turn)), go_on, *state)
        collected.append(results[len(state) :])
        state = tuple(results[: len(state)])
    return *state, *_stacked(collected)


@reads("Scan", limits=_LIMITS)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    state, slices, collected = inputs[:-num_scan_inputs], [], []
    for index, x in enumerate(inputs[-num_scan_inputs:]):
        axis = _nth(scan_input_axes, index)
        _require_fixed(x.shape[axis])
        slices.append(x.unbind(axis)[:: -1 if _nth(scan_input_directions, index) else 1])
    for items in zip(*slices, strict=True):
        results = body(*state, *items)
        collected.append(results[len(state) :])
        state = results[: len(state)]
    sequences = [
        (y.flip(0) if _nth(scan_output_directions, i) else y).movedim(0, _nth(scan_output_axes, i))
        for i, y in enumerate(_stacked(collected))
    ]
    return *state, *sequences


def _nth(settings: Sequence[int], index: int) -> int:
    return settings[index] if settings else 0


@reads("Scan", until=8)
def scan_of_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> Any:
    if lengths is not None:
        raise Unsupported("its input sequence_lens is not supported")
    options: Any = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    items = zip(*(x.unbind(0) for x in inputs), strict=True)
    return tuple(_stacked([scan(*item, body=body, **options) for item in items]))
