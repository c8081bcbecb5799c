"""Tensors made from sizes or other tensors' shapes, and dynamic sizes used as numbers."""

from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.size_arithmetic import compute_size
from patcher.graph.sizes import expression_of, is_fixed
from patcher.graph.types import SYMBOLIC
from patcher.lowering.operands import input_sizes, result_shape, result_type
from patcher.lowering.rules import alias
from patcher.plugins import rule

aten = torch.ops.aten


def ones(length: int) -> Tensor:
    """Interp is the one layer that makes a blob whose size is read off another."""
    if is_fixed(length):
        return torch.ones(length)
    return F.interpolate(torch.ones(1, 1, 1, 1), (1, length)).reshape(length)


def as_tensor(value: Any) -> Tensor:
    """A 0-d tensor for a number, which may be a formula of dynamic sizes."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, SYMBOLIC):
        return torch.tensor(value)
    symbols = input_sizes()

    def known(part: sympy.Basic) -> Tensor | None:
        return ones(symbols[part]).sum().long() if part in symbols else None

    return torch.as_tensor(compute_size(expression_of(value), known))


def filled(value: Any) -> Tensor:
    wanted = result_type()
    if not isinstance(value, (Tensor, *SYMBOLIC)):
        value = torch.tensor(
            value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64
        )
    return as_tensor(value).to(wanted.dtype).expand(wanted.shape)


@alias(
    aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero,
    aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided,
    aten.empty_permuted,
)  # fmt: skip
def zeros(*args: Any, **options: Any) -> Tensor:
    return filled(0)


@alias(aten.ones, aten.ones_like, aten.new_ones)
def ones_like(*args: Any, **options: Any) -> Tensor:
    return filled(1)


@alias(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(*args: Any, **options: Any) -> Tensor:
    return filled(args[-1])


@alias(aten.copy)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return filled(source)


@rule(aten.arange, why="ncnn has no range of dynamic length")
def arange(*bounds: Any, **options: Any) -> Tensor:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return (ones(result_shape()[0]).cumsum(0) - 1) * step + start
