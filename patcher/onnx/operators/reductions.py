"""Reductions, running totals and ranking."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patcher.onnx.operators.registry import reads
from patcher.onnx.values import is_known


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % max(x.ndim, 1) for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.float().mean(axes, keep)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": torch.sum,
    "ReduceMean": _mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceLogSum": lambda x, *how: x.sum(*how).log(),
    "ReduceSumSquare": lambda x, *how: x.square().sum(*how),
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x.float(), 2, *how),
}


def _register(operator: str, function: Callable[..., Tensor]) -> None:
    @reads(operator)
    def reduction(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:  # a square or a logarithm is still taken
            return function(x[None], [0], False).to(x.dtype)
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)


for _operator, _function in _REDUCTIONS.items():
    _register(_operator, _function)


def _place(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def place(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return place


reads("ArgMax")(_place(torch.argmax))
reads("ArgMin")(_place(torch.argmin))


@reads("TopK", no_effect=["sorted"])  # unsorted results may come in any order
def top(x: Tensor, k: int, *, axis: int, largest: int = 1) -> Any:
    if is_known(x):  # of equal values the first must come first, which ncnn's rule sees to
        ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
        return tuple(part.narrow(axis, 0, k) for part in ranked)
    return x.topk(k, axis, bool(largest))


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        y = x.flip(axis) if reverse else x
        if exclusive:
            first = torch.full_like(y.narrow(axis, 0, 1), neutral)
            y = torch.cat([first, y], axis).narrow(axis, 0, x.shape[axis])
        y = function(y, axis).to(x.dtype)
        return y.flip(axis) if reverse else y

    return running


reads("CumSum")(_running(torch.cumsum, 0))
reads("CumProd", limits="a fixed length")(_running(torch.cumprod, 1))
