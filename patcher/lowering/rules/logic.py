"""Comparisons, logic and selection, on bools held as 0 and 1."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.lowering.bounds import lower_bound
from patcher.lowering.operands import is_constant, is_float, result_shape, result_type
from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.gather import choose
from patcher.lowering.simplify import unexpanded
from patcher.lowering.special_values import blown_up, may_be_nan
from patcher.plugins import rule

aten = torch.ops.aten

NO_COMPARISON = "ncnn has no comparisons"
NO_LOGIC = "ncnn has no logical operators"


def _number(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) else +x if isinstance(x, bool) else x


def below(a: Any, b: Any) -> Tensor:
    """1.0 where a < b. ncnn's sign of NaN is never -1, so NaN and `inf - inf` give 0."""
    if isinstance(a, Tensor) and isinstance(b, int) and not is_float(a) and lower_bound(a) >= b:
        return torch.zeros(()).expand(a.shape)
    difference = _number(a) - _number(b)
    if not (is_float(a) or is_float(b)):
        return (-difference).clamp(0, 1)
    return (-difference.sign()).relu()


def _are_numbers(*values: Any) -> Any:
    """1.0 where none is NaN."""
    return math.prod(below(-1.0, as_tensor(x).abs()) for x in values if may_be_nan(x))


@rule(aten.lt, why=NO_COMPARISON)
def less(a: Tensor, b: Any) -> Tensor:
    return below(a, b)


@rule(aten.gt, why=NO_COMPARISON)
def greater(a: Tensor, b: Any) -> Tensor:
    return below(b, a)


@rule(aten.le, why=NO_COMPARISON)
def less_or_equal(a: Tensor, b: Any) -> Tensor:
    return (1 - below(b, a)) * _are_numbers(a, b)


@rule(aten.ge, why=NO_COMPARISON)
def greater_or_equal(a: Tensor, b: Any) -> Tensor:
    return (1 - below(a, b)) * _are_numbers(a, b)


@rule(aten.eq, why=NO_COMPARISON)
def equal(a: Tensor, b: Any) -> Tensor:
    if not (is_float(a) or is_float(b)):
        return 1 - not_equal(a, b)
    return (1 - below(a, b) - below(b, a)) * _are_numbers(a, b)


@rule(aten.ne, why=NO_COMPARISON)
def not_equal(a: Tensor, b: Any) -> Tensor:
    if not (is_float(a) or is_float(b)):
        return (_number(a) - _number(b)).sign().abs()
    return 1 - equal(a, b)


@rule(aten.isnan, why=NO_COMPARISON)
def isnan(x: Tensor) -> Tensor:
    return 1 - below(-1.0, x.float().abs())


@rule(aten.isinf, why=NO_COMPARISON)
def isinf(x: Tensor) -> Tensor:
    return 1 - isnan(x) - isfinite(x)


@rule(aten.isfinite, why=NO_COMPARISON)
def isfinite(x: Tensor) -> Tensor:
    positive = x.float().abs() + 1
    return below(positive * 0.5, positive)


@rule(aten.signbit, why=NO_COMPARISON, limits="a guard refuses zeros, whose sign ncnn loses")
def signbit(x: Tensor) -> Tensor:
    return below(x, 0)


def _truth(x: Any) -> Tensor:
    return as_tensor(x).bool().float()


def _require_bools() -> None:
    if result_type().dtype != torch.bool:
        raise Unsupported("ncnn holds integers as floats, which have no bits to combine")


@rule(aten.logical_not, why=NO_LOGIC)
def logical_not(x: Tensor) -> Tensor:
    return 1 - _truth(x)


@rule(aten.bitwise_not, why=NO_LOGIC)
def bitwise_not(x: Tensor) -> Tensor:
    all_set = 1 if x.dtype == torch.bool else 255 if x.dtype == torch.uint8 else -1
    return all_set - x.float()


@rule(aten.logical_and, why=NO_LOGIC)
def logical_and(a: Any, b: Any) -> Tensor:
    return _truth(a) * _truth(b)


@rule(aten.logical_or, why=NO_LOGIC)
def logical_or(a: Any, b: Any) -> Tensor:
    return torch.maximum(_truth(a), _truth(b))


@rule(aten.logical_xor, why=NO_LOGIC)
def logical_xor(a: Any, b: Any) -> Tensor:
    return (_truth(a) - _truth(b)).abs()


@rule(aten.bitwise_and, aten.__and__, why=NO_LOGIC, limits="a bool, or a mask of low bits")
def bitwise_and(a: Any, b: Any) -> Tensor:
    if type(b) is int and b >= 0 and b & (b + 1) == 0:
        return a % (b + 1)
    for flag, number in ((a, b), (b, a)):
        if getattr(flag, "dtype", None) == torch.bool != result_type().dtype:
            return flag * (number % 2)
    _require_bools()
    return logical_and(a, b)


@rule(aten.bitwise_or, aten.__or__, why=NO_LOGIC, limits="bools")
def bitwise_or(a: Any, b: Any) -> Tensor:
    _require_bools()
    return logical_or(a, b)


@rule(aten.bitwise_xor, aten.__xor__, why=NO_LOGIC, limits="bools")
def bitwise_xor(a: Any, b: Any) -> Tensor:
    _require_bools()
    return logical_xor(a, b)


@rule(aten.bitwise_left_shift, aten.__lshift__, why="ncnn has no shifts")
def shift_left(a: Any, bits: Any) -> Tensor:
    return a * 2**bits


@rule(aten.bitwise_right_shift, aten.__rshift__, why="ncnn has no shifts")
def shift_right(a: Any, bits: Any) -> Tensor:
    return a // 2**bits


@rule(
    aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar,
    why="ncnn has no where",
)  # fmt: skip
def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    shape = result_shape()
    mask, a, b = (unexpanded(as_tensor(x)) for x in (condition, a, b))
    if is_constant(mask) and mask.numel() == 1:
        return (a if mask else b).expand(shape)
    if may_be_nan(a) or may_be_nan(b):
        return choose(mask, a.float(), b.float()).expand(shape)
    mask = mask.float()
    if _is_finite(a) and _is_finite(b):
        return (mask * a.float() + (1 - mask) * b.float()).expand(shape)
    # Plus infinity lets a side through `minimum`, and minus infinity shuts it out.
    gate = blown_up(mask - 0.5)
    sides = [(x.float(), g) for x, g in ((a, gate), (b, -gate)) if not _is_minus_infinity(x)]
    passed = [torch.minimum(x, g) for x, g in sides] or [b]
    return (torch.maximum(*passed) if len(passed) == 2 else passed[0]).expand(shape)


def _is_finite(x: Tensor) -> bool:
    return not x.is_floating_point() or (is_constant(x) and bool(x.isfinite().all()))


def _is_minus_infinity(x: Tensor) -> bool:
    return is_constant(x) and bool((x == -math.inf).all())


@rule(aten.masked_fill, why="ncnn has no masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask.bool(), as_tensor(value).to(x.dtype), x)


@rule(aten.nan_to_num, why=NO_COMPARISON)
def nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x
    largest = torch.finfo(torch.float32).max
    high, low = (largest if posinf is None else posinf), (-largest if neginf is None else neginf)
    stand_in = x.isnan() * (nan or 0.0) + x.isinf() * torch.where(x > 0, high, low)
    return choose(x.isfinite(), x, stand_in)


@rule(aten.one_hot, why=NO_COMPARISON)
def one_hot(labels: Tensor, classes: int) -> Tensor:
    return labels.unsqueeze(-1) == torch.arange(classes)


@rule(aten.tril, why="pnnx does not convert triangles")
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_distance_from_diagonal(x) > diagonal, 0)


@rule(aten.triu, why="pnnx does not convert triangles")
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_distance_from_diagonal(x) < diagonal, 0)


def _distance_from_diagonal(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2]).unsqueeze(-1)
