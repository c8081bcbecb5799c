"""Branches and loops, which run in Python. A body is a function from inputs to outputs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.onnx.choices import RUN, assume
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import as_tensor, is_known, known

Body = Callable[..., tuple[Any, ...]]

_MOST_TURNS = 10_000  # each is written out
_LIMITS = f"a count that is fixed, and at most {_MOST_TURNS:,}"


@reads("If", chooses=True, limits="between two networks or two shapes, the example's branch")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> Any:
    if not (run := RUN.get()):
        return then_branch() if condition else else_branch()
    site, chosen = run.site(), run.choices.branches
    if run.is_trial and not is_known(condition) and site not in chosen:
        is_switch = site[0] in run.choices.switches
        chosen[site] = (
            bool(condition) if is_switch or not _agree(then_branch, else_branch) else None
        )
    if site not in chosen:
        return then_branch() if condition else else_branch()
    if (is_then := chosen[site]) is None:
        pairs = zip(then_branch(), else_branch(), strict=True)
        return tuple(torch.where(condition.reshape(()), *map(as_tensor, pair)) for pair in pairs)
    assume(f"a condition stays {str(is_then).lower()}", condition != is_then)
    return then_branch() if is_then else else_branch()


def _agree(*branches: Body) -> bool:
    """Whether both can run, and give tensors of the same shapes."""
    token = RUN.set(None)  # so that the attempt chooses nothing
    try:
        first, second = ([x.size() for x in each()] for each in branches)
    except Exception:
        return False
    finally:
        RUN.reset(token)
    return first == second


def _require_fixed(turns: Any) -> None:
    if not is_fixed(turns):
        raise Unsupported("ncnn has no loops, and its count follows a dynamic size: fix that size")


def _stacked(turns: Sequence[Sequence[Any]]) -> list[Tensor]:
    return [torch.stack([as_tensor(x) for x in parts]) for parts in zip(*turns, strict=True)]


@reads("Loop", limits=_LIMITS)
def loop(most: int | None = None, go_on: Any = None, *state: Any, body: Body, outputs: int) -> Any:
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
    if not collected and outputs > len(state):
        raise Unsupported("it takes no turn, and ncnn has no empty tensors")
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
