"""Keeps a dynamic size symbolic when code does its arithmetic with 0-d tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from patcher.graph.ir import constant_of, family_of, map_leaves, type_of
from patcher.graph.types import TensorType


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return a // b if rounding_mode else a / b


def _first(value: Any, *args: Any, **options: Any) -> Any:
    return value


# By the name of the ATen or TorchScript operator.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        [
            "NumToTensor",
            "ScalarImplicit",
            "Float",
            "scalar_tensor",
            "clone",
            "detach",
            "reshape",
            "to",
            "_to_copy",
        ],
        _first,
    ),
    **{
        name: getattr(operator, name)
        for name in ["abs", "mul", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floordiv": operator.floordiv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "Int": torch.sym_int,
    "Bool": bool,
}


def as_size_formula(node: Node) -> Any:
    """The node's one value as a symbolic number, or None if it depends on more than sizes."""
    tensor_type = type_of(node)
    if not isinstance(tensor_type, TensorType) or tensor_type.shape not in ((), (1,)):
        return None
    if (value := constant_of(node)) is not None:
        return value.item()
    function = ON_NUMBERS.get(getattr(family_of(node), "__name__", ""))
    if function is None:
        return None
    numbers = {source: as_size_formula(source) for source in node.all_input_nodes}
    if any(number is None for number in numbers.values()):
        return None
    args, kwargs = map_leaves(Node, numbers.__getitem__, (node.args, node.kwargs))
    result = function(*args, **kwargs)
    is_truncated = isinstance(result, torch.SymFloat) and not tensor_type.dtype.is_floating_point
    return torch.sym_int(result) if is_truncated else result
