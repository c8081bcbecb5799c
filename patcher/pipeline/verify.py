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
from patcher.diagnose.locating import Route
from patcher.errors import ExportError, UsageError
from patcher.graph.ir import Program, type_of
from patcher.net.layers import Layer, read_layers
from patcher.net.weights import has_fp16
from patcher.pipeline.check import check_model
from patcher.pipeline.preparing import capture_and_lower, output_names, with_test_set
from patcher.pipeline.proving import prove, prove_state
from patcher.pipeline.reporting import reporting
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.runtime.manifest import STATE, SUFFIX, Blob, Manifest
from patcher.sources.spec import ExportSpec
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks, risk_findings
from patcher.targets.registry import chosen_targets
from patcher.toolchain.emit import stock_trace
from patcher.toolchain.files import scratch_folder
from patcher.toolchain.ncnn_files import MANIFEST_NAME, NcnnFiles
from patcher.toolchain.ncnn_runner import Backend
from patcher.toolchain.pnnx_runner import batch_axes_in, foreign_layers
from patcher.verify.describe import describe
from patcher.verify.runs import Requirement, Runs
from patcher.verify.size_conditions import valid_sizes
from patcher.verify.test_set import TestSet
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, example_trials

_PASS_IDS_ON = ("Split", "Reshape", "Crop", "Permute", "Squeeze", "ExpandDims")


def verify_files(subject: Subject, param: Path, spec: ExportSpec, explains: bool = True) -> Report:
    """Only the .param is parsed, so a layer whose weights `Net` cannot read does no harm."""
    layers, weights = read_layers(param), param.with_suffix(".bin")
    if not weights.is_file():
        raise UsageError(f"{param} needs {weights}, which is missing")
    spec = replace(spec, fp16=has_fp16(weights))
    own = NcnnFiles(param.with_name(param.name.removesuffix(".ncnn.param") + SUFFIX))
    if own.manifest.is_file() and own.param.name == param.name and _has_roles(own):
        return _verify_own_files(subject, own, spec)
    devices = [target for target in chosen_targets(spec) if target.takes_ncnn_files]
    with reporting(subject, spec) as report, scratch_folder(0) as folder:
        if foreign := foreign_layers(param):
            message = f"{param} has layers that ncnn does not: {', '.join(foreign)}"
            advice = "convert the model with pnnx-patcher"
            raise ExportError([Finding("pnnx-incomplete", message, next=advice, stage="pnnx")])
        spec.on_step("Running the model")
        trials = example_trials(subject)
        captured = capture_all_sizes(subject, spec.disable)
        program, names = captured.program, output_names(captured.results)
        trials += FreshTrials(subject, program, trials[0]).run()
        tests = TestSet(names, [with_stable_ties(program, trial) for trial in trials])

        files = NcnnFiles(folder / MANIFEST_NAME)
        manifest = _manifest(subject, program, tests, param, layers)
        manifest = replace(manifest, param=str(param.absolute()), bin=str(weights.absolute()))
        manifest.write(files.manifest)
        if devices:
            risks = half_risks(program, subject.examples[0])
            report.findings += risk_findings(risks, "`convert` keeps its layer in fp32")
        route = Route(subject, program, trace=lambda: (_trace(subject), tuple))
        runs = Runs(files, spec.timeout)
        wanted = Requirement(Backend(), tests, spec.tolerance_for(spec.fp16))
        for _, how in () if explains else runs.verdict(wanted).failures:
            raise ExportError([Finding("mismatch", f"in ncnn, {how}")])
        prove(runs, route, tests, devices, spec, report)
    if others := [p for p in spec.targets if p.name not in {target.name for target in devices}]:
        checked = check_model(subject, replace(spec, targets=tuple(others)))
        report.findings += checked.findings
        report.targets += checked.targets
    return report


def _has_roles(files: NcnnFiles) -> bool:
    manifest = Manifest.read(files.manifest)
    return any(blob.role for blob in (*manifest.inputs, *manifest.outputs))


def _verify_own_files(subject: Subject, files: NcnnFiles, spec: ExportSpec) -> Report:
    """Their guards, state, noise and counts are blobs, which the model is given too."""
    manifest = Manifest.read(files.manifest)
    if manifest.generation:
        raise UsageError("verify takes no generator's files; `convert` proves them as it writes")
    inputs = [x for x in manifest.inputs if x.role == STATE and x.name in subject.names]
    spec = replace(spec, state={blob.name: str(blob.about) for blob in inputs})
    with reporting(subject, spec) as report, scratch_folder(0) as folder:
        ready = with_test_set(capture_and_lower(subject, spec, report), spec, report)
        names = [[blob.name for blob in each] for each in (manifest.inputs, manifest.outputs)]
        if names != [ready.subject.names, ready.tests.names]:
            message = f"{files.param} has the blobs {names}, which are not the model's"
            raise ExportError([Finding("mismatch", message)])
        copy = NcnnFiles(folder / MANIFEST_NAME)
        paths = {"param": str(files.param.absolute()), "bin": str(files.bin.absolute())}
        replace(manifest, **paths).write(copy.manifest)  # type: ignore[arg-type]
        runs, route = Runs(copy, spec.timeout), Route(ready.subject, ready.captured, ready.program)
        prove(runs, route, ready.tests, chosen_targets(spec), spec, report)
        prove_state(ready, runs, spec, report)
    return report


def _manifest(
    subject: Subject, program: Program, tests: TestSet, param: Path, layers: list[Layer]
) -> Manifest:
    """pnnx's script says how the blobs are fed. Without it, a leading 1 is taken for the batch."""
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
    manifest = describe(program, subject.names, tests.names, dtypes, {}, valid)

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
