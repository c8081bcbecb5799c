"""Reads and writes by index that have a simpler form."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from patcher.onnx.operators.indexing import assign_through_mask, assign_to_grid, read_through_mask
from patcher.onnx.operators.registry import Reader
from patcher.onnx.steps import Plan, Step

Makers = Mapping[Any, Step]


def simplify_lookups(plan: Plan) -> None:
    makers = {value: step for step in plan.steps for value in step.outputs if step.reader}
    for step in plan.steps:
        if step.operator.endswith("DequantizeLinear") and step.reader:
            _dequantize_table(step, plan, makers)
        elif step.operator == "ScatterND" and step.attributes.get("reduction", "none") == "none":
            _find_grid(step, plan, makers)
            _find_mask(step, assign_through_mask, makers)
        elif step.operator == "GatherND" and not step.attributes.get("batch_dims"):
            _find_mask(step, read_through_mask, makers)


def _made_by(value: Any, operator: str, makers: Makers) -> Step | None:
    return step if (step := makers.get(value)) and step.operator == operator else None


def _dequantize_table(step: Step, plan: Plan, makers: Makers) -> None:
    """The table is dequantised once, in place of its rows, so that it can be an embedding."""
    lookup = _made_by(step.inputs[0], "Gather", makers)
    if not (lookup and step.reader):
        return
    table, *grid = (plan.constants.get(value) for value in [lookup.inputs[0], *step.inputs[1:]])
    if table is not None and all(x is not None and x.numel() == 1 for x in grid):
        (real,) = step.reader([table, *grid], step.attributes)
        step.operator, step.reader, step.attributes = "Gather", lookup.reader, lookup.attributes
        step.inputs = [plan.add_constant(real), lookup.inputs[1]]


def _find_grid(step: Step, plan: Plan, makers: Makers) -> None:
    """PyTorch's exporter writes `x[:, i] = y` with the coordinates of every element."""
    joined = _made_by(step.inputs[1], "Concat", makers)
    if not (joined and step.reader and joined.attributes["axis"] == -1):
        return
    vectors = []
    for column in joined.inputs:
        widened = _made_by(column, "Unsqueeze", makers)
        if not (spread := widened and _made_by(widened.inputs[0], "Expand", makers)):
            return
        vectors.append(spread.inputs[0])
    counting = [_counts_up(vector, plan, makers) for vector in vectors]
    step.reader = Reader(partial(assign_to_grid, counting))
    step.inputs, step.attributes = [*step.inputs, *vectors], {}


def _find_mask(step: Step, function: Callable[..., Any], makers: Makers) -> None:
    """Exporters write `x[mask]` with the coordinates of the mask's true elements."""
    turned = _made_by(step.inputs[1], "Transpose", makers)
    if not (step.reader and turned and list(turned.attributes.get("perm") or [1, 0]) == [1, 0]):
        return
    if listed := _made_by(turned.inputs[0], "NonZero", makers):
        step.reader, step.attributes = Reader(function), {}
        step.inputs = [step.inputs[0], listed.inputs[0], *step.inputs[2:]]


def _counts_up(vector: Any, plan: Plan, makers: Makers) -> bool:
    reshaped = _made_by(vector, "Reshape", makers)
    numbers = _made_by(reshaped.inputs[0] if reshaped else vector, "Range", makers)
    given = [plan.constants.get(value) for value in numbers.inputs[::2]] if numbers else []
    return [x if x is None else x.item() for x in given] == [0, 1]
