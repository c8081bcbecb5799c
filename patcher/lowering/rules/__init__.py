"""Rules, a file for each family of operators.

A rule is plain PyTorch. What it calls is lowered in turn, constants fold, and a float result
is labelled with the dtype that the operator returns.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from patcher.plugins import RULES, Function, Patch, rule

ALIAS = "another name for operators that pnnx converts"
COMPLEX = "complex "  # the prefix of a target that is for calls on complex values
EXACT = "exact "  # and of one for the model's own calls whose last bit matters


def alias(*operators: object) -> Callable[[Function], Function]:
    """A rule that changes nothing worth telling the user about."""
    return rule(*operators, why=ALIAS)


def complex_rule(*operators: object, limits: str = "") -> Callable[[Function], Function]:
    return _prefixed(COMPLEX, operators, "ncnn has no complex numbers", limits)


def exact_rule(*operators: object, why: str, limits: str = "") -> Callable[[Function], Function]:
    return _prefixed(EXACT, operators, why, limits)


def _prefixed(
    prefix: str, operators: tuple[object, ...], why: str, limits: str
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.add(Patch(function, tuple(prefix + str(op) for op in operators), why, limits))
        return function

    return register


def load_rules() -> None:
    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
