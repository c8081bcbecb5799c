"""For each built-in rule, a function that needs it and inputs for that function."""

from rule_cases import (
    arithmetic,
    complex_numbers,
    exact,
    indexing,
    layers,
    logic,
    reductions,
    shapes,
)
from rule_cases.kit import CASES, fixed, signed

__all__ = [
    "CASES",
    "arithmetic",
    "complex_numbers",
    "exact",
    "fixed",
    "indexing",
    "layers",
    "logic",
    "reductions",
    "shapes",
    "signed",
]
