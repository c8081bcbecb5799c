"""Replays an ONNX graph with PyTorch's operators."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import onnx_ir as ir
from torch import Tensor

from patcher.errors import ExportError, Unsupported
from patcher.onnx.advice import cut_at
from patcher.onnx.choices import RUN, Run, held
from patcher.onnx.definitions import body_of, by_reference
from patcher.onnx.fusions import fuse
from patcher.onnx.ordering import in_program_order
from patcher.onnx.size_arithmetic import on_sizes
from patcher.onnx.steps import Opsets, Plan, Step, plan_of
from patcher.onnx.values import as_tensor, is_known, known
from patcher.report.findings import Finding, Origin, merge_repeats
from patcher.torch_private import without_modes

At = Callable[[Origin | None], None]


def prepare(graph: ir.Graph) -> Plan:
    with without_modes():
        try:
            plan = plan_of(graph, graph.opset_imports)
        except Unsupported as error:
            finding = Finding("unsupported-op", "a constant cannot be read", why=str(error))
            raise ExportError([finding]) from error
        _simplify(plan, {})
    return plan


def replay(plan: Plan, inputs: Sequence[Tensor], at: At) -> dict[Any, Any]:
    results = _run(plan, {}, at, *(x.float() if x.is_floating_point() else x for x in inputs))
    outputs = {value.name: as_tensor(x) for value, x in zip(plan.outputs, results, strict=True)}
    at(None)
    return outputs


def _simplify(plan: Plan, outer: Mapping[Any, Tensor]) -> None:
    """Computes what depends on no input, so that fusions see the weights as they are used."""
    constants, left = ChainMap(plan.constants, dict(outer)), []
    for step in plan.steps:
        inputs = [constants.get(value) for value in step.inputs]
        if _is_pure(step) and all(value in constants for value in step.needs()):
            results = _folded(step, inputs, plan.opsets)
            if results and is_known(*results):
                constants.update(zip(step.outputs, results, strict=False))
                constants.pop(None, None)
                continue
        left.append(step)
        for body in step.bodies.values():
            _simplify(body, constants)
    plan.steps = left
    plan.constants.update({value: outer[value] for value in plan.needs() if value in outer})
    fuse(plan)
    plan.steps = in_program_order(plan)


def _folded(step: Step, inputs: list[Any], opsets: Opsets) -> tuple[Any, ...]:
    """Nothing if it fails: the step is then reported if the replay comes to it."""
    try:
        if step.reader is None and not step.has_body:
            return by_reference(step, inputs, opsets)
        return _results(step, inputs, {}, opsets, lambda origin: None)
    except Exception:
        return ()


def _is_pure(step: Step) -> bool:
    return not (step.bodies or (step.reader and step.reader.is_random))


def _run(plan: Plan, outer: Mapping[Any, Any], at: At, *inputs: Any) -> tuple[Any, ...]:
    unread = [step for step in plan.steps if not (step.reader or step.has_body)]
    if unread:
        raise ExportError(merge_repeats(_refusal(step, step.obstacle) for step in unread))
    values: ChainMap[Any, Any] = ChainMap({}, plan.constants, outer)  # type: ignore[arg-type]
    values.update(zip(plan.inputs, inputs, strict=False))
    for step in plan.steps:
        at(step.origin)
        if run := RUN.get():
            run.origin = step.origin
        operands = [None if value is None else values.get(value) for value in step.inputs]
        try:
            operands = list(map(held, step.inputs, operands))
            results = _results(step, operands, values, plan.opsets, at)
            _require_outputs(step, results)
            if run and step.reader and step.reader.is_random:
                _note_draw(run, step.outputs[0].name, results[0])
        except Unsupported as error:
            raise ExportError([_refusal(step, str(error))]) from error
        values.update(zip(step.outputs, results, strict=False))
    return tuple(values.get(value) for value in plan.outputs)


def _results(
    step: Step, inputs: Sequence[Any], values: Mapping[Any, Any], opsets: Opsets, at: At
) -> tuple[Any, ...]:
    if step.reader and (results := on_sizes(step, inputs)) is not None:
        return results
    if step.reader is None:
        try:
            return _run(body_of(step, inputs, opsets), {}, lambda origin: None, *inputs)
        except ExportError as error:  # the user knows only the outer node
            part = error.findings[0]
            raise Unsupported(step.obstacle or f"{part.message}: {part.why}") from error
    bodies = {name: partial(_run, body, values, at) for name, body in step.bodies.items()}
    results = step.reader(inputs, {**step.attributes, **bodies})
    if _is_pure(step) and is_known(*inputs):
        return tuple(known(x) if isinstance(x, Tensor) else x for x in results)
    return results


def _require_outputs(step: Step, results: Sequence[Any]) -> None:
    for value, x in zip_longest(step.outputs, results):
        is_wanted = value is not None and (value.uses() or value.is_graph_output())
        if is_wanted and x is None and not step.operator.startswith("Optional"):
            raise Unsupported(f"its output {value.name} is not supported")


def _note_draw(run: Run, name: str, drawn: Tensor) -> None:
    if name in run.drawn:
        raise Unsupported("it draws random numbers inside a loop")
    run.drawn[name] = drawn


def _refusal(step: Step, why: str) -> Finding:
    message = f"the ONNX operator {step.operator} cannot be read"
    why = why or "it is not among the operators that docs/reference/operators.md lists"
    return Finding("unsupported-op", message, origin=step.origin, why=why, next=cut_at(step.node))
