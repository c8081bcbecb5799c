"""Works out the ports of ncnn files that came by another route, and so have no manifest."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from patcher.errors import ExportError
from patcher.graph.ir import Program, type_of
from patcher.interface.describe import describe
from patcher.interface.size_conditions import valid_sizes
from patcher.net.layers import Layer, read_layers
from patcher.report.findings import Finding
from patcher.runtime.manifest import Blob, Ports
from patcher.sources.subject import Subject
from patcher.toolchain.pnnx_runner import batch_axes_in, foreign_layers
from patcher.verify.test_set import TestSet

_PASS_IDS_ON = ("Split", "Reshape", "Crop", "Permute", "Squeeze", "ExpandDims")


def require_ncnn_layers(param: Path) -> None:
    if foreign := foreign_layers(param):
        message = f"{param} has layers that ncnn does not: {', '.join(foreign)}"
        advice = "convert the model with pnnx-patcher"
        raise ExportError([Finding("pnnx-incomplete", message, next=advice, stage="pnnx")])


def require_same_blobs(ports: Ports, inputs: list[str], outputs: list[str]) -> None:
    names = [[blob.name for blob in each] for each in (ports.inputs, ports.outputs)]
    if names != [inputs, outputs]:
        message = f"{ports.param} has the blobs {names}, which are not the model's"
        raise ExportError([Finding("mismatch", message)])


def foreign_ports(subject: Subject, program: Program, tests: TestSet, param: Path) -> Ports:
    """pnnx's script says how the blobs are fed. Without it, a leading 1 is taken for the batch."""
    layers = read_layers(param)
    read = {blob for layer in layers for blob in layer.inputs}
    inputs = _in_order([layer.outputs[0] for layer in layers if layer.kind == "Input"])
    written = [blob for layer in layers if layer.kind != "Input" for blob in layer.outputs]
    outputs = [blob for blob in written if re.fullmatch(r"out\d+", blob)]
    outputs = _in_order(outputs or [blob for blob in written if blob not in read])
    if (len(inputs), len(outputs)) != (len(subject.names), len(tests.names)):
        message = (
            f"{param} has {len(inputs)} inputs and {len(outputs)} outputs, where the model has "
            f"{len(subject.names)} and {len(tests.names)}"
        )
        raise ExportError([Finding("mismatch", message, stage="pnnx")])
    script = param.with_name(f"{param.name.removesuffix('.ncnn.param')}_ncnn.py")
    axes = batch_axes_in(script.read_text("utf-8", "replace")) if script.is_file() else {}
    dtypes = [torch.int32 if _reaches_embed(blob, layers) else torch.float32 for blob in inputs]
    valid = valid_sizes(program, program, tests.inputs)
    ports = describe(program, subject.names, tests.names, dtypes, {}, valid)

    def renamed(blobs: list[Blob], names: list[str], nodes: Sequence[Any]) -> list[Blob]:
        shapes = [type_of(node).shape for node in nodes]
        guesses = [0 if len(shape) > 1 and str(shape[0]) == "1" else None for shape in shapes]
        rows = zip(blobs, names, guesses, strict=True)
        return [
            replace(blob, blob=name, batch_axis=axes.get(name, guess)) for blob, name, guess in rows
        ]

    return replace(
        ports,
        param=str(param.absolute()),
        bin=str(param.with_suffix(".bin").absolute()),
        inputs=renamed(ports.inputs, inputs, program.inputs),
        outputs=renamed(ports.outputs, outputs, program.outputs),
    )


def _in_order(blobs: list[str]) -> list[str]:
    is_numbered = all(re.fullmatch(r"(in|out)\d+", blob) for blob in blobs)
    return sorted(blobs, key=lambda blob: (len(blob), blob)) if is_numbered else blobs


def _reaches_embed(blob: str, layers: list[Layer]) -> bool:
    return any(
        layer.kind == "Embed"
        or (layer.kind in _PASS_IDS_ON and any(_reaches_embed(b, layers) for b in layer.outputs))
        for layer in layers
        if blob in layer.inputs[:1]
    )
