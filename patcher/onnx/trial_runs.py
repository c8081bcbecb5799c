"""Makes a file's choices, by running it on the examples."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import ExportError
from patcher.onnx.choices import Choices
from patcher.onnx.replay import replay
from patcher.onnx.steps import Plan, Step
from patcher.onnx.values import known

Sources = frozenset[ir.Value | None]  # the inputs whose values matter, and None for noise


def make_choices(plan: Plan, examples: Sequence[Sequence[Tensor]]) -> Choices | None:
    """None if the file leaves nothing open."""
    behind: dict[Any, Sources] = {value: frozenset([value]) for value in plan.inputs}
    steps = list(_with_sources(plan, behind))
    wanted = {x for step, _ in steps if step.reader for x in step.reader.settings(step.inputs)}
    settings = {
        value: known(x.clone())
        for value, x, *others in zip(plan.inputs, *examples, strict=True)
        if value in wanted and all(torch.equal(x, other) for other in others)
    }
    found = [
        (step, sources)
        for step, sources in steps
        if step.reader and (step.reader.is_random or (step.reader.chooses and sources))
    ]
    if not (found or settings):
        return None
    switches = {
        step.origin
        for step, sources in found
        if not any(map(_is_float, sources)) and _has_weights(step)
    }
    choices = Choices(switches, settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for example in examples:
            try:
                with choices.running(is_trial=True):
                    replay(plan, example, lambda origin: None)
            except ExportError:
                raise
            except Exception:  # capture meets it too, and says where
                return None
    return choices


def _with_sources(plan: Plan, behind: dict[Any, Sources]) -> Iterator[tuple[Step, Sources]]:
    for step in plan.steps:
        sources: Sources = frozenset().union(*(behind.get(value, ()) for value in step.inputs))
        yield step, sources
        for body in step.bodies.values():
            behind.update(dict.fromkeys(body.inputs, sources))
            yield from _with_sources(body, behind)
            sources = sources.union(*(behind.get(value, ()) for value in body.outputs))
        if step.reader and step.reader.is_random:
            sources |= {None}
        if step.operator not in ("Shape", "Size"):
            behind.update(dict.fromkeys(filter(None, step.outputs), sources))


def _has_weights(step: Step) -> bool:
    return any(
        any(x.ndim > 1 for x in body.constants.values()) or any(map(_has_weights, body.steps))
        for body in step.bodies.values()
    )


def _is_float(source: ir.Value | None) -> bool:
    return source is None or source.dtype is None or source.dtype.is_floating_point()
