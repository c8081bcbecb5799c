"""Ties each ncnn layer to the model's call that it is for, with its error and its range."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from torch.fx import Node

from patcher.bundle.files import Files
from patcher.devices.device import Device
from patcher.diagnose.divergence import Step
from patcher.diagnose.locating import Inputs, ncnn_run
from patcher.diagnose.matching import Matches, match, node_values
from patcher.graph.ir import Program, origin_of
from patcher.net.kinds import Shapes
from patcher.net.layers import Layer
from patcher.net.limits import scale_of
from patcher.net.precision import may_use_fp16
from patcher.net.survey import Survey, shapes_in
from patcher.report.findings import Origin
from patcher.report.summary import LayerRecord
from patcher.verify.trials import Trial


def layer_origins(
    files: Files, here: Device, program: Program, trial: Trial, layers: Sequence[Layer] = ()
) -> tuple[dict[str, Origin], Shapes]:
    """Of the files' layers, or of these that they were made from. The run also shows each shape."""
    survey, steps = here.survey(files, trial.arrays), [*map(Step.of, layers or files.layers)]
    return _origins(steps, _matches(survey, node_values(program, trial.inputs))), shapes_in(survey)


def nodes_by_layer(
    layers: Sequence[Layer], survey: Survey, values: Iterator[tuple[Node, np.ndarray]]
) -> dict[str, list[Node]]:
    """The calls whose work each layer does. `values` are theirs, on the inputs of the survey."""
    return _own_nodes([*map(Step.of, layers)], _matches(survey, values))


def _matches(survey: Survey, values: Iterator[tuple[Node, np.ndarray]]) -> Matches:
    samples: dict[Hashable, np.ndarray] = {blob: each.sample for blob, each in survey.items()}
    sizes: dict[Hashable, int] = {blob: math.prod(each.shape) for blob, each in survey.items()}
    return match(samples, values, sizes)


def layer_records(
    files: Files, here: Device, program: Program, inputs: Inputs
) -> list[LayerRecord]:
    run = ncnn_run(files, here, inputs)
    matches = match(run.values, node_values(program, inputs))
    origins = _origins(run.steps, matches)
    in_fp16 = {layer.name for layer in files.layers if may_use_fp16(layer)}

    def record(step: Step) -> LayerRecord:
        error = max(matches.by_value[key][0] for key in step.outputs)
        return LayerRecord(
            step.name,
            step.kind,
            origins[step.name].place,
            error if np.isfinite(error) else None,
            max(scale_of(run.values[key]) for key in step.outputs),
            "fp16" if step.name in in_fp16 else "fp32",
        )

    return [record(step) for step in run.steps if step.kind not in ("Split", "MemoryData")]


def _own_nodes(steps: Sequence[Step], matches: Matches) -> dict[str, list[Node]]:
    """A fused layer also does the work of the calls before its own that have no layer."""

    def is_matched(step: Step) -> bool:
        return any(matches.by_value[key][1] for key in step.outputs)

    claimed, own = set[Node](), {step.name: list[Node]() for step in steps}
    for step in (x for x in steps if x.kind not in ("Split", "MemoryData")):
        pending = [node for key in step.outputs for node in matches.by_value[key][1][:1]]
        while pending:
            if (node := pending.pop()) not in claimed and node.op != "get_attr":
                claimed.add(node)
                own[step.name].append(node)
                pending += node.all_input_nodes
    # Where a pass made several layers of one, only the last has values that a call has.
    readers = {blob: step for step in steps for blob in step.inputs}
    for step in (x for x in reversed(steps) if x.inputs and not is_matched(x)):
        if (reader := readers.get(step.outputs[0])) and reader.kind != "Slice":
            own[step.name] = own[reader.name]
    return own


def _origins(steps: Sequence[Step], matches: Matches) -> dict[str, Origin]:
    origins = {}
    for name, own in _own_nodes(steps, matches).items():
        first = min(own, key=lambda node: (_only_moves(node), node), default=None)
        origins[name] = Origin() if first is None else origin_of(first)
    writers = {blob: step.name for step in steps for blob in step.outputs}
    for step in (x for x in steps if x.kind == "Slice" and x.inputs[0] in writers):
        # Joined layers have no call of their own, and belong to the module around theirs.
        if origins[joined := writers[step.inputs[0]]] == Origin():
            origins[joined] = Origin(origins[step.name].module.rpartition(".")[0])
    return origins


def _only_moves(node: Node) -> bool:
    return getattr(node.target, "is_view", True)
