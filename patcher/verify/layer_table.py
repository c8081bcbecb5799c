"""Ties each ncnn layer to the model's call that it is for, with its error and its range."""

from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from patcher.graph.ir import Program, origin_of
from patcher.report.findings import Origin
from patcher.report.summary import LayerRecord
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.verify.compare import scale_of
from patcher.verify.divergence import Run
from patcher.verify.locating import Inputs, ncnn_run
from patcher.verify.matching import match, node_values


@dataclass(frozen=True)
class LayerTable:
    run: Run
    nodes: dict[str, list[Node]]  # by layer, the calls whose work it does
    errors: dict[str, float]

    def origin(self, layer: str) -> Origin:
        return origin_of(self.nodes[layer][0]) if self.nodes.get(layer) else Origin()

    def records(self) -> list[LayerRecord]:
        return [
            LayerRecord(
                step.name,
                step.kind,
                self.origin(step.name).place,
                error if np.isfinite(error := self.errors[step.name]) else None,
                max(scale_of(self.run.values[key]) for key in step.outputs),
            )
            for step in self.run.steps
            if step.kind not in ("Split", "MemoryData")
        ]


def layer_table(files: NcnnFiles, program: Program, inputs: Inputs) -> LayerTable:
    run = ncnn_run(files, inputs)
    matches = match(run.values, node_values(program, inputs))
    claimed: set[Node] = set()
    nodes, errors = {}, {}
    for step in run.steps:
        found = [matches.by_value[key] for key in step.outputs]
        errors[step.name] = max(error for error, _ in found)
        # A fused layer also does the work of the calls before its own that have no layer.
        pending, own = [node for _, nearest in found for node in nearest[:1]], []
        while pending and step.kind != "Split":
            if (node := pending.pop()) not in claimed and node.op != "get_attr":
                claimed.add(node)
                own.append(node)
                pending += node.all_input_nodes
        nodes[step.name] = sorted(own, key=lambda node: (_only_moves(node), node))
    return LayerTable(run, nodes, errors)


def _only_moves(node: Node) -> bool:
    return getattr(node.target, "is_view", True)
