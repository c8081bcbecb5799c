"""Finds activations that are spelt out. Exporters have many spellings, so values are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.onnx.operators.registry import Reader
from patcher.onnx.steps import Plan, Step

_CURVES = {"Clip", "Erf", "Exp", "HardSigmoid", "Max", "Min", "Relu", "Sigmoid", "Softplus", "Tanh"}
_POINTWISE = _CURVES | {"Add", "Div", "Identity", "Mul", "Neg", "Pow", "Reciprocal", "Sub"}
_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.hardswish, F.hardsigmoid, F.mish,
]  # fmt: skip
_MOST_STEPS = 12
_TOLERANCE = 1e-5  # for the rounding of a formula's constants; the two GELUs differ by 5e-4


def fuse_activations(plan: Plan) -> None:
    far = torch.logspace(1, 30, 59, dtype=torch.float64)
    probe = torch.cat([-far, torch.linspace(-10, 10, 641, dtype=torch.float64), far])
    answers = [(function, function(probe)) for function in _ACTIVATIONS]
    # For a value: each earlier one that it is a function of, with the steps between them.
    formulas: dict[Any, dict[Any, list[Step]]] = {}
    for index, step in enumerate(plan.steps):
        if not _is_pointwise(step, plan):
            continue
        formulas[step.outputs[0]] = _formulas(step, plan, formulas)
        for source, steps in formulas[step.outputs[0]].items():
            if len(steps) < 2 or not any(each.operator in _CURVES for each in steps):
                continue
            values = _evaluate(steps, {source: probe}, plan).flatten()
            for function, answer in answers:
                if torch.allclose(values, answer, _TOLERANCE, _TOLERANCE):
                    plan.steps[index] = _fused(function, source, steps, plan)


def _is_pointwise(step: Step, plan: Plan) -> bool:
    constants = [plan.constants[value] for value in step.inputs if value in plan.constants]
    are_scalars = all(x.numel() == 1 and x.is_floating_point() for x in constants)
    return step.operator in _POINTWISE and step.reader is not None and are_scalars


def _formulas(step: Step, plan: Plan, earlier: dict[Any, Any]) -> dict[Any, list[Step]]:
    operands = [value for value in step.needs() if value not in plan.constants]
    routes = [{value: [], **earlier.get(value, {})} for value in operands]
    shared = [source for source in routes[0] if all(source in r for r in routes)] if routes else []
    found = {s: [*dict.fromkeys(each for r in routes for each in r[s]), step] for s in shared}
    return {source: steps for source, steps in found.items() if len(steps) <= _MOST_STEPS}


def _evaluate(steps: list[Step], values: dict[Any, Tensor], plan: Plan) -> Tensor:
    for step in steps:
        assert step.reader
        inputs = [values.get(value, plan.constants.get(value)) for value in step.inputs]
        (values[step.outputs[0]],) = step.reader(inputs, step.attributes)
    return values[steps[-1].outputs[0]]


def _fused(function: Callable[..., Tensor], source: Any, steps: list[Step], plan: Plan) -> Step:
    scalars = [plan.constants[v] for step in steps for v in step.inputs if v in plan.constants]
    rank = max((x.ndim for x in scalars), default=0)

    def activation(x: Tensor) -> Tensor:
        return function(x if x.ndim >= rank else x[(None,) * (rank - x.ndim)])

    return Step("activation", Reader(activation), [source], {}, steps[-1].outputs, steps[-1].node)
