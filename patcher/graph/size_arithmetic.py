"""Computes a symbolic size with tensors, for graphs that must work it out at run time."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch

from patcher.errors import Unsupported


def _larger(a: Any, b: Any) -> Any:
    return (a + b + abs(a - b)) // 2


def _smaller(a: Any, b: Any) -> Any:
    return (a + b - abs(a - b)) // 2


def _power(base: Any, exponent: Any) -> Any:
    is_count = isinstance(exponent, int) and exponent > 0
    return math.prod([base] * (exponent - 1), start=base) if is_count else base**exponent


_LARGEST_DENOMINATOR = 4096
_DIVISIONS, _MODULI = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")
_ROUND_DOWN = ("FloorToInt", "floor", "TruncToInt")  # sizes are not negative
_ROUND_UP = ("CeilToInt", "ceiling")

# By the name of the sympy class, most of which are torch's own.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Max": lambda *values: reduce(_larger, values),
    "Min": lambda *values: reduce(_smaller, values),
    "Abs": abs,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("ToFloat", "Identity"), lambda value: value),
    **dict.fromkeys(("FloorToInt", "floor"), torch.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), torch.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), torch.trunc),
    "RoundToInt": torch.round,
    "OpaqueUnaryFn_sqrt": torch.sqrt,
}


def compute_size(expression: sympy.Basic, known: Callable[[sympy.Basic], Any]) -> Any:
    """`known` gives a 0-d tensor for each symbol, and for any larger part that it has at hand."""
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    if (value := known(expression)) is not None:
        return value
    kind = type(expression).__name__
    if ratio := expression.args if kind in _DIVISIONS + _MODULI else _as_whole_division(expression):
        top, bottom = ratio
        # ncnn's `//` rounds towards zero, so whole steps lift a top such as `-n` above it.
        lift = sum(abs(term) for term in sympy.Add.make_args(top) if _may_be_negative(term))
        a, b = (compute_size(part, known) for part in (top + lift * bottom, bottom))
        if kind in _MODULI:
            return a - a // b * b
        return a // b - compute_size(lift, known) if lift else a // b
    if (function := _FUNCTIONS.get(kind)) is None:
        raise Unsupported(f"ncnn cannot compute the size {expression}")
    return function(*(compute_size(part, known) for part in expression.args))


def _may_be_negative(term: sympy.Basic) -> bool:
    """Of itself, that is: `(n - 3) // 2` is negative only for sizes that are too small to use."""
    products = (part for part in sympy.preorder_traversal(term) if part.is_Mul)
    return not term.is_nonnegative and any(part.could_extract_minus_sign() for part in products)


def _as_whole_division(expression: sympy.Basic) -> tuple[sympy.Basic, sympy.Basic] | None:
    """A rounded fraction of sizes as `a // b`, which is exact, and which pnnx can write."""
    kind = type(expression).__name__
    if kind not in _ROUND_DOWN + _ROUND_UP:
        return None
    top, bottom = sympy.fraction(sympy.together(_as_fraction(expression.args[0])))
    if not (top.is_integer and bottom.is_integer):
        return None
    return top + (bottom - 1 if kind in _ROUND_UP else 0), bottom


def as_written(factor: np.floating) -> Fraction:
    """The ratio that a factor stands for. The digits of 1/300 would overflow ncnn's integers."""
    simple = Fraction(float(factor)).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if type(factor)(simple) == factor else Fraction(str(factor))


def _as_fraction(expression: sympy.Basic) -> sympy.Basic:
    kind = type(expression).__name__
    if expression.is_Float:
        return sympy.Rational(as_written(np.float64(expression)))
    if kind in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv", "ToFloat"):
        return _FUNCTIONS[kind](*map(_as_fraction, expression.args))
    return expression
