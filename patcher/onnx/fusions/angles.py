"""Finds the angles of a spectrum, which PyTorch's exporter spells with a quotient and a branch.

That spelling gives NaN for a zero, and -pi for a negative real number. onnxruntime meets neither
where a transform's length is not a power of two, since it then leaves rounding in every part. Our
transform has exact zeros, and `atan2` gives them the angles that the model was trained on.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from patcher.onnx.operators.registry import Reader
from patcher.onnx.steps import Plan, Step

_PICK_A_PART = "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"
_DEPTH = 5  # of the spelling


def fuse_angles(plan: Plan) -> None:
    makers = {value: step for step in plan.steps for value in step.outputs if step.reader}

    def spelling(value: Any, ends: Mapping[Any, str], depth: int = 0) -> Any:
        if value in plan.constants and plan.constants[value].numel() == 1:
            return round(plan.constants[value].item(), 5)
        if value in ends or not (step := makers.get(value)) or depth == _DEPTH:
            return ends.get(value)
        return step.operator, *(spelling(x, ends, depth + 1) for x in step.inputs)

    slope, pi = ("Atan", ("Div", "y", "x")), round(math.pi, 5)
    turned = "Where", ("Greater", "y", 0), ("Add", slope, pi), ("Sub", slope, pi)
    for step in (x for x in plan.steps if x.operator == "Where" and x.reader):
        arc = makers.get(step.inputs[2])
        quotient = makers.get(arc.inputs[0]) if arc and arc.operator == "Atan" else None
        if not (quotient and all(_is_rounded_spectrum(x, plan, makers) for x in quotient.inputs)):
            continue
        ends = dict(zip(quotient.inputs, "yx", strict=False))
        if spelling(step.outputs[0], ends) == ("Where", ("Less", "x", 0), turned, slope):
            step.operator, step.reader, step.inputs = "angle", Reader(_angle), [*ends]


def _angle(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.atan2(y, x)


def _is_rounded_spectrum(value: Any, plan: Plan, makers: Mapping[Any, Step]) -> bool:
    while (step := makers.get(value)) and step.operator in _PICK_A_PART:
        value = step.inputs[0]
    if not (step and step.operator == "STFT"):
        return False
    window, length = (plan.constants.get(x) for x in [*step.inputs, None, None][2:4])
    size = len(window) if window is not None else int(length) if length is not None else 1
    return size.bit_count() > 1
