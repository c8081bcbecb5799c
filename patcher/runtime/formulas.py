"""The formulas of dynamic sizes that a manifest holds."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from .errors import UsageError

_OPERATIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: math.pow,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.USub: operator.neg, ast.Not: operator.not_,
    ast.And: lambda *terms: all(terms), ast.Or: lambda *terms: any(terms),
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    "abs": abs, "float": float, "max": max, "min": min, "round": round,
    "math.ceil": math.ceil, "math.floor": math.floor, "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
}  # fmt: skip


def names_in(formula: int | str) -> set[str]:
    """The dynamic sizes in it."""
    return set(re.findall(r"\bsize\d+\b", str(formula)))


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def evaluate_formula(formula: int | str, sizes: Mapping[str, int]) -> Any:
    """Formulas are Python arithmetic. They come from a file, so they never meet `eval`."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(op, operand):
                return _OPERATIONS[type(op)](value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATIONS[type(op)](value(left), value(right))
            case ast.BoolOp(op, terms):
                return _OPERATIONS[type(op)](*map(value, terms))
            case ast.Call(function, arguments, []):
                return _OPERATIONS[ast.unparse(function)](*map(value, arguments))
        raise KeyError(type(node).__name__)

    if formula in sizes:
        return sizes[str(formula)]
    try:
        return value(_parsed(str(formula)))
    except (KeyError, SyntaxError, ArithmeticError) as error:
        raise UsageError(f"the manifest's formula {formula!r} cannot be evaluated") from error
