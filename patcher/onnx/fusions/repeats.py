"""Merges steps that do the same, as exporters ask for one shape or one selection many times."""

from typing import Any

from torch import Tensor

from patcher.onnx.steps import Plan, Step

_MOST_COMPARED = 16  # elements of a constant


def merge_repeats(plan: Plan) -> None:
    first: dict[Any, Step] = {}
    same: dict[Any, Any] = {}
    for step in plan.steps:
        step.inputs = [same.get(value, value) for value in step.inputs]
        if step.reader is None or step.reader.is_random or step.bodies or None in step.outputs:
            continue
        operands = tuple(_content(plan.constants.get(value, value)) for value in step.inputs)
        attributes = tuple((name, _content(x)) for name, x in step.attributes.items())
        earlier = first.setdefault((step.operator, operands, attributes, len(step.outputs)), step)
        same.update(zip(step.outputs, earlier.outputs, strict=True))


def _content(x: Any) -> Any:
    if isinstance(x, Tensor):
        return (x.dtype, repr(x.tolist()), x.shape) if x.numel() <= _MOST_COMPARED else id(x)
    return tuple(x) if isinstance(x, list) else x
