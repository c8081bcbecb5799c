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


def alias(*operators: object) -> Callable[[Function], Function]:
    """A rule that changes nothing worth telling the user about."""
    return rule(*operators, why=ALIAS)


def complex_rule(*operators: object, limits: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        targets = tuple(COMPLEX + str(operator) for operator in operators)
        RULES.add(Patch(function, targets, "ncnn has no complex numbers", limits))
        return function

    return register


def load_rules() -> None:
    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
