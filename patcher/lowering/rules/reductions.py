"""Sums, extremes, statistics, norms and running totals."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed
from patcher.lowering.operands import along, axes, axis, result_shape
from patcher.lowering.rules import alias
from patcher.lowering.special_values import HUGE, blown_up, holds_infinity
from patcher.plugins import rule

aten = torch.ops.aten


def _kept(op: Any, x: Tensor, dims: Any) -> Tensor:
    """A reduction in its native form."""
    return op(x.float(), axes(x, dims), True) if x.ndim else x.float()


def _as_result(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype)


@alias(aten.sum)
def total(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    result = _kept(aten.sum.dim_IntList, _as_result(x, dtype), dims).reshape(result_shape())
    return result.sign() if dtype == torch.bool else result


@alias(aten.mean)
def mean(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _kept(aten.mean.dim, x, dims).reshape(result_shape())


@alias(aten.prod)
def product(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None or x.ndim == 0 else (x, axis(x, dim))
    return aten.prod.dim_int(_as_result(x, dtype).float(), dim, True).reshape(result_shape())


def _extreme(op: Any, x: Tensor, dims: Any) -> Tensor:
    if not holds_infinity(x):
        return _kept(op, x, dims).reshape(result_shape())
    # ncnn starts its search at the largest finite number. Doubling overflows back to infinity.
    return _kept(op, (x * 0.5).clamp(-2e38, 2e38), dims).reshape(result_shape()) * 2


@alias(aten.amax, aten.max.default)
def amax(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return _extreme(aten.amax, x, dims)


@alias(aten.amin, aten.min.default)
def amin(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return _extreme(aten.amin, x, dims)


@rule(aten.any, aten._is_any_true, why="ncnn has no logical reductions")
def any_true(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dims == [] else amax(x.bool(), dims)


@rule(aten.all, aten._is_all_true, why="ncnn has no logical reductions")
def all_true(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dims == [] else amin(x.bool(), dims)


@alias(aten.softmax.int, aten._softmax)
def softmax(x: Tensor, dim: int, *dtype: Any) -> Tensor:
    return torch.atleast_1d(x).float().softmax(axis(x, dim)).reshape(x.shape)


@rule(
    aten.log_softmax.int, aten._log_softmax, why="pnnx takes the log of a softmax, which underflows"
)
def log_softmax(x: Tensor, dim: int, *dtype: Any) -> Tensor:
    shifted = x.float() - _kept(aten.amax, x, dim)
    return shifted - _kept(aten.sum.dim_IntList, shifted.exp(), dim).clamp(min=1).log()


@rule(aten.logsumexp, why="ncnn's logsumexp overflows above 88")
def logsumexp(x: Tensor, dims: Any, keepdim: bool = False) -> Tensor:
    largest = _kept(aten.amax, x.float().clamp(min=-HUGE), dims)
    total = _kept(aten.sum.dim_IntList, (x - largest).exp(), dims)
    # A total of 0 means that the row was all minus infinity.
    result = torch.minimum(total.clamp(min=1).log() + largest, blown_up(total - 0.5))
    return result.reshape(result_shape())


def _variance(x: Tensor, args: tuple[Any, ...], correction: Any) -> tuple[Tensor, Tensor]:
    """Takes the arguments of every overload: (), (unbiased), or (dims, unbiased, keepdim)."""
    dims, unbiased = (
        (None, *args) if args and isinstance(args[0], bool) else (*args, None, True)[:2]
    )
    if correction is None:
        correction = int(unbiased is not False)
    centre = _kept(aten.mean.dim, x, dims)
    count = math.prod(x.shape[dim] for dim in axes(x, dims))
    variance = _kept(aten.mean.dim, (x - centre).square(), dims)
    if correction:
        has_no_degrees = is_fixed(count) and count <= correction
        variance = variance * (math.inf if has_no_degrees else count / (count - correction))
    return variance.reshape(result_shape()), centre.reshape(result_shape())


NO_VARIANCE = "ncnn has no variance"


@rule(aten.var, why=NO_VARIANCE)
def var(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _variance(x, args, correction)[0]


@rule(aten.std, why=NO_VARIANCE)
def std(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _variance(x, args, correction)[0].sqrt()


@rule(aten.var_mean, why=NO_VARIANCE)
def var_mean(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    return _variance(x, args, correction)


@rule(aten.std_mean, why=NO_VARIANCE)
def std_mean(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    variance, centre = _variance(x, args, correction)
    return variance.sqrt(), centre


@rule(aten.linalg_vector_norm, aten.norm, why="pnnx gets most norms wrong but p=1 and p=2")
def vector_norm(x: Tensor, p: Any = 2, dims: Any = None, *rest: Any, **options: Any) -> Tensor:
    p = 2 if p is None else p
    if math.isinf(p):
        return (amax if p > 0 else amin)(x.abs(), dims)
    if p == 0:
        return total(x != 0, dims)
    if p in (1, 2):
        return total(x.abs(), dims) if p == 1 else total(x.square(), dims).sqrt()
    return total(x.abs() ** p, dims) ** (1 / p)


@alias(aten.cumsum)
def cumsum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    running = torch.atleast_1d(_as_result(x, dtype)).float().cumsum(axis(x, dim))
    return running.reshape(x.shape)


@dataclass(frozen=True)
class _Scan:
    combine: Callable[[Tensor, Tensor], Tensor]
    reduce: Callable[[Tensor, int], Tensor]
    neutral: float

    def __call__(self, x: Tensor, dim: int) -> Tensor:
        """In log2(n) rounds, each of which doubles the reach. A dynamic length takes all pairs."""
        size, reach = x.shape[dim] if x.ndim else 1, 1
        if not is_fixed(size):
            is_later = torch.arange(size) > torch.arange(size)[:, None]
            pairs = torch.where(is_later, self.neutral, x.movedim(dim, -1)[..., None, :])
            return self.reduce(pairs, -1).movedim(-1, dim)
        while reach < size:
            done, rest = x.tensor_split([reach], dim)
            x = torch.cat([done, self.combine(x.narrow(dim, 0, size - reach), rest)], dim)
            reach *= 2
        return x


NO_SCAN = "ncnn has a running sum, but no other running total"
_running_max = _Scan(torch.maximum, torch.amax, -math.inf)


@rule(aten.cumprod, why=NO_SCAN)
def cumprod(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _Scan(torch.mul, torch.prod, 1)(_as_result(x, dtype).float(), dim)


@rule(aten.logcumsumexp, aten._logcumsumexp, why=NO_SCAN)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _Scan(torch.logaddexp, torch.logsumexp, -math.inf)(x, dim)


def _with_places(values: Tensor, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    places = along(torch.arange(x.shape[dim]), dim, x.ndim) if x.ndim else 0
    return values, _running_max(((x == values) * places).float(), dim)


@rule(aten.cummax, why=NO_SCAN)
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _with_places(_running_max(x.float(), dim), x, dim)


@rule(aten.cummin, why=NO_SCAN)
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _with_places(_Scan(torch.minimum, torch.amin, math.inf)(x.float(), dim), x, dim)
