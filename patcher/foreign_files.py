"""Judges ncnn files that were made by another route, such as stock pnnx."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patcher.capture.dynamic import capture_all_sizes
from patcher.capture.state import rolled_back
from patcher.errors import ExportError, UsageError
from patcher.graph.ir import Program, type_of
from patcher.manifest import SUFFIX, Blob, Manifest
from patcher.options import Options
from patcher.pipeline import output_names, reporting
from patcher.proof import prove
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject
from patcher.toolchain.emit import stock_trace
from patcher.toolchain.files import scratch_folder
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.param import Layer, read_layers
from patcher.toolchain.pnnx_runner import batch_axes_in, foreign_layers
from patcher.toolchain.weights import has_fp16
from patcher.verify.describe import describe
from patcher.verify.judge import Judge
from patcher.verify.locating import Route
from patcher.verify.size_conditions import valid_sizes
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, example_trials

_PASS_IDS_ON = ("Split", "Reshape", "Crop", "Permute", "Squeeze", "ExpandDims")


def verify_files(subject: Subject, param: Path, options: Options) -> Report:
    layers, weights = read_layers(param), param.with_suffix(".bin")
    if not weights.is_file():
        raise UsageError(f"{param} needs {weights}, which is missing")
    options = replace(options, fp16=has_fp16(weights))
    with reporting(subject, options) as report, scratch_folder(0) as folder:
        if foreign := foreign_layers(param):
            message = f"{param} has layers that ncnn does not: {', '.join(foreign)}"
            advice = "convert the model with pnnx-patcher"
            raise ExportError([Finding("pnnx-incomplete", message, next=advice, stage="pnnx")])
        options.on_step("Running the model")
        trials = example_trials(subject)
        captured = capture_all_sizes(subject, options.disable)
        program, names = captured.program, output_names(captured.results)
        trials += FreshTrials(subject, program, trials[0]).run()
        judge = Judge(names, [with_stable_ties(program, trial) for trial in trials])

        files = NcnnFiles(folder / f"model{SUFFIX}", options.timeout)
        manifest = _manifest(subject, program, judge, param, layers)
        replace(manifest, param=str(param.absolute()), bin=str(weights.absolute())).write(
            files.manifest
        )
        route = Route(subject, program, None, files, lambda: (_trace(subject), tuple), options.fp16)
        prove(route, judge, options, report, None)
    return report


def _manifest(
    subject: Subject, program: Program, judge: Judge, param: Path, layers: list[Layer]
) -> Manifest:
    """pnnx's script says how the blobs are fed. Without it, a leading 1 is taken for the batch."""
    read = {blob for layer in layers for blob in layer.inputs}
    inputs = _in_order([layer.outputs[0] for layer in layers if layer.kind == "Input"])
    written = [blob for layer in layers if layer.kind != "Input" for blob in layer.outputs]
    outputs = [blob for blob in written if re.fullmatch(r"out\d+", blob)]
    outputs = _in_order(outputs or [blob for blob in written if blob not in read])
    if (len(inputs), len(outputs)) != (len(subject.names), len(judge.names)):
        message = (
            f"{param} has {len(inputs)} inputs and {len(outputs)} outputs, where the model has "
            f"{len(subject.names)} and {len(judge.names)}"
        )
        raise ExportError([Finding("mismatch", message, stage="pnnx")])
    script = param.with_name(f"{param.name.removesuffix('.ncnn.param')}_ncnn.py")
    axes = batch_axes_in(script.read_text(errors="replace")) if script.is_file() else {}
    dtypes = [torch.int32 if _reaches_embed(blob, layers) else torch.float32 for blob in inputs]
    valid = valid_sizes(program, program, judge.inputs)
    manifest = describe(program, subject.names, judge.names, dtypes, {}, valid)

    def renamed(blobs: list[Blob], names: list[str], nodes: Sequence[Any]) -> list[Blob]:
        shapes = [type_of(node).shape for node in nodes]
        guesses = [0 if len(shape) > 1 and str(shape[0]) == "1" else None for shape in shapes]
        rows = zip(blobs, names, guesses, strict=True)
        return [
            replace(blob, blob=name, batch_axis=axes.get(name, guess)) for blob, name, guess in rows
        ]

    return replace(
        manifest,
        inputs=renamed(manifest.inputs, inputs, program.inputs),
        outputs=renamed(manifest.outputs, outputs, program.outputs),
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


def _trace(subject: Subject) -> Any:
    """The stock route's first step, to tell its faults from those of pnnx and ncnn."""

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = subject.root

        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(tensors_in(subject(inputs)))

    with rolled_back(subject.root, watch_writes=False):
        return stock_trace(Flat(), tuple(subject.examples[0]), check_trace=False)
