"""Operators whose rules are right only for some values. A guard refuses the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patcher.graph.exactness import families
from patcher.graph.ir import Program, constant_of, family_of, origin_of
from patcher.interface.assumptions import Assumption
from patcher.lowering.rules.matrices import LARGEST_EXPONENT_NORM


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


# The operators, the place of the operand, the claim, and where the claim is broken.
_DOMAINS: list[tuple[str, int, str, Callable[[Tensor], Tensor]]] = [
    (
        "i0 special_i0 special_i1 special_modified_bessel_i0 special_modified_bessel_i1",
        0, "a Bessel function's operand stays within 88", lambda x: x.abs() > 88,
    ),
    ("special_erfcx", 0, "the operand of erfcx stays above -9", lambda x: x < -9),
    ("lgamma digamma special_digamma", 0, "a gamma function meets no pole", _is_pole),
    ("polygamma special_polygamma", 1, "a gamma function meets no pole", _is_pole),
    ("special_zeta", 0, "the first operand of zeta stays above 1", lambda x: x <= 1),
    ("special_zeta", 1, "the second operand of zeta stays above 0", lambda x: x <= 0),
    ("signbit", 0, "signbit meets no zero", lambda x: (x == 0) & x.is_floating_point()),
    (
        "linalg_matrix_exp", 0, f"a matrix's norm stays within {LARGEST_EXPONENT_NORM:,}",
        lambda x: x.abs().sum(-1) > LARGEST_EXPONENT_NORM,
    ),
]  # fmt: skip


def domain_assumptions(program: Program) -> list[Assumption]:
    calls: dict[Any, list[Any]] = {}
    for node in program.live_nodes():
        calls.setdefault(family_of(node), []).append(node)
    return [
        Assumption(claim, origin_of(node), [operand], is_broken)
        for names, place, claim, is_broken in _DOMAINS
        for family in sorted(families(names), key=str)
        for node in calls.get(family, ())
        if isinstance(operand := node.args[place], torch.fx.Node) and constant_of(operand) is None
    ]
