"""The form of an operation. Operations of one form can be one node of a graph that they share."""

import re
from collections.abc import Hashable
from enum import Enum, auto
from functools import cache
from typing import Any

import sympy
import torch

from patcher.graph.ir import leaves
from patcher.partition.tape import Op, Value
from patcher.torch_private import OpOverload, schema


class Slot(Enum):
    """What may differ between them at one operand."""

    NOTHING = auto()
    WEIGHT = auto()  # which must be the same constant
    TENSOR = auto()
    SIZE = auto()
    PLACE = auto()  # where a slice starts
    NUMBER = auto()  # for which a tensor can stand in


_SIZES = re.compile("(output_)?size|shape|sizes|end|length|pad|repeats|split_size.*")
_NUMBERS = "self", "other", "min", "max", "value", "weight"
_TAKE_NUMBERS = "masked_fill", "where", "floor_divide"
_HAVE_WEIGHTS = re.compile(".*(linear|conv|norm|embedding|prelu).*|lstm.*|gru.*|rnn_.*")
_PRODUCTS = re.compile("(add|badd)?b?mm|matmul|einsum|mv")
_DATA = "input", "self", "hx", "indices", "offsets", "data"
_SMALLEST_MATRIX = 256


def slots_of(op: Op) -> list[Slot]:
    """For each operand."""
    names = [*_names(op.target)[: len(op.args)], *op.kwargs]
    given = zip(names, (*op.args, *op.kwargs.values()), strict=True)
    return [_slot(op, name, leaf) for name, value in given for leaf in leaves(value)]


def form_of(op: Op, slots: list[Slot], by_shape: bool) -> Hashable:
    """With `by_shape`, fixed sizes that differ make different forms."""

    def typed(value: Value) -> Hashable:
        sizes = (n if isinstance(n, int) and (by_shape or not n) else None for n in value.shape)
        return value.dtype, *sizes

    def part(operand: Any, slot: Slot) -> Hashable:
        if slot is Slot.TENSOR:
            return typed(operand)
        if slot is Slot.WEIGHT:
            return operand
        is_fixed = slot is Slot.NOTHING or (by_shape and slot is Slot.SIZE and type(operand) is int)
        return repr(operand) if is_fixed else slot

    lengths = (len(x) for x in op.args if isinstance(x, list | tuple))
    results = (typed(x) for x in op.gives if x)
    # Unrelated glue is kept apart by its line. A module is one and the same wherever it is called.
    line = 0 if op.scope or Slot.WEIGHT in slots else op.origin.line
    return op.target, line, *lengths, *op.kwargs, *map(part, op.operands, slots), *results


@cache
def _names(target: OpOverload) -> list[str]:
    return [argument.name for argument in schema(target).arguments]


def _slot(op: Op, name: str, operand: Any) -> Slot:
    if isinstance(operand, Value):
        return Slot.WEIGHT if _is_weight(op, name, operand) else Slot.TENSOR
    if not (is_formula := isinstance(operand, sympy.Basic)) and type(operand) not in (int, float):
        return Slot.NOTHING
    is_pointwise = torch.Tag.pointwise in op.target.tags or op.name in _TAKE_NUMBERS
    if is_pointwise and name in _NUMBERS and name not in op.kwargs:
        return Slot.NUMBER
    if name in ("start", "index") and op.name.startswith(("slice", "select")):
        return Slot.PLACE
    is_size = type(operand) is int and _SIZES.fullmatch(name)
    return Slot.SIZE if is_formula or is_size else Slot.NOTHING


def _is_weight(op: Op, name: str, value: Value) -> bool:
    if (constant := value.constant) is None:
        return False
    if not constant.numel() or (
        _PRODUCTS.fullmatch(op.name) and constant.numel() >= _SMALLEST_MATRIX
    ):
        return True
    return bool(_HAVE_WEIGHTS.fullmatch(op.name)) and name not in _DATA
