"""Runs a step on dynamic sizes, so that they stay formulas and do not become tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed
from patcher.onnx.steps import Step
from patcher.onnx.values import (
    Sizes,
    from_numbers,
    is_known,
    known,
    torch_dtype,
)

_MOST_NUMBERS = 64  # more than that is data, not a shape


def _is_real(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)


def _divide(a: Any, b: Any) -> Any:
    if _is_real(a) or _is_real(b):
        return a / b
    if b < 0:
        return -_divide(a, -b)
    return -(-a // b) if a < 0 else a // b


def _modulo(a: Any, b: Any, fmod: int = 0) -> Any:
    return a - torch.sym_int(_divide(a, b)) * b if fmod else a % b


def _cast(number: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return bool(number != 0)
    return (torch.sym_float if dtype.is_floating_point else torch.sym_int)(number)


def _clip(number: Any, min: Any = None, max: Any = None) -> Any:
    number = number if min is None else torch.sym_max(number, min)
    return number if max is None else torch.sym_min(number, max)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda a, b: bool(compare(a, b))


_ON_EACH: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Mod": _modulo,
    "Neg": operator.neg, "Abs": abs, "Pow": operator.pow, "Clip": _clip,
    "Sqrt": torch.sym_sqrt, "Reciprocal": lambda n: 1 / n, "Relu": lambda n: torch.sym_max(n, 0),
    "Floor": lambda n: torch.sym_float(math.floor(n)),
    "Ceil": lambda n: torch.sym_float(math.ceil(n)),
    "Round": lambda n: torch.sym_float(round(n)),
    "Max": lambda *ns: reduce(torch.sym_max, ns), "Min": lambda *ns: reduce(torch.sym_min, ns),
    "Cast": lambda n, to: _cast(n, torch_dtype(to)),
    "Where": lambda flag, a, b: a if flag else b,
    "Equal": _comparison(operator.eq),
    "Less": _comparison(operator.lt), "LessOrEqual": _comparison(operator.le),
    "Greater": _comparison(operator.gt), "GreaterOrEqual": _comparison(operator.ge),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "ReduceProd": operator.mul, "ReduceSum": operator.add,
    "ReduceMax": torch.sym_max, "ReduceMin": torch.sym_min,
}  # fmt: skip
# Operators that only move elements, with the inputs that they move.
_MOVES = {
    **dict.fromkeys(
        ("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape", "Slice", "Split",
         "Squeeze", "Tile", "Transpose", "Unsqueeze"),
        slice(1),
    ),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
}  # fmt: skip


def on_sizes(step: Step, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if the step is not arithmetic on sizes."""
    if step.operator == "CastLike" and isinstance(inputs[0], Sizes):
        like = inputs[1]
        if isinstance(like, Tensor):
            return (_on_each(_cast, inputs[:1], {"dtype": like.dtype}),)
    if not any(isinstance(x, Sizes) for x in inputs) or not all(map(_is_numbers, inputs)):
        return None
    if function := _ON_EACH.get(step.operator):
        return (_on_each(function, inputs, step.attributes),)
    if step.operator in _REDUCTIONS and isinstance(inputs[0], Sizes) and inputs[0].ndim == 1:
        if step.attributes.get("noop_with_empty_axes") and len(inputs) == 1:
            return (inputs[0],)
        total = reduce(_REDUCTIONS[step.operator], inputs[0])
        return (from_numbers([total] if step.attributes["keepdims"] else total),)
    return _moved(step, list(inputs)) if step.operator in _MOVES else None


def _is_numbers(x: Any) -> bool:
    return x is None or isinstance(x, Sizes) or (is_known(x) and x.numel() <= _MOST_NUMBERS)


def _array(x: Any) -> Sizes:
    if not isinstance(x, Tensor):
        return np.asarray(x, object)
    # A factor of 0.1 is meant as that: in float32, 10 times it is 1 and not a little more.
    numbers = x.numpy().astype(str).astype(float) if x.is_floating_point() else x
    return np.array(numbers.tolist(), object).reshape(x.shape)


def _on_each(function: Callable[..., Any], inputs: Sequence[Any], attributes: Any) -> Any:
    each = np.broadcast(*map(_array, inputs))
    results = np.array([function(*numbers, **attributes) for numbers in each], object)
    return from_numbers(results.reshape(each.shape))


def _moved(step: Step, inputs: list[Any]) -> tuple[Any, ...] | None:
    """The reader moves the numbers' places, and the numbers follow."""
    numbers: list[Any] = []
    for index in range(len(inputs))[_MOVES[step.operator]]:
        array = _array(inputs[index])
        inputs[index] = known(torch.arange(array.size).reshape(array.shape) + len(numbers))
        numbers += array.flat
    is_combining = step.attributes.get("reduction", "none") != "none"
    if is_fixed(*numbers) or not is_known(*inputs) or is_combining or step.reader is None:
        return None
    pool = np.array(numbers, object)
    return tuple(
        from_numbers(pool[places.numpy()]) for places in step.reader(inputs, step.attributes)
    )
