"""The way through: task -> capture -> lower -> pnnx -> net passes -> verify -> write."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patcher.errors import ExportError, raise_errors
from patcher.net.faults import avoid_faults, faults_in
from patcher.net.reshapes import keep_packing_in_reshapes
from patcher.pipeline.blob_roles import with_initial_states
from patcher.pipeline.generating import bundle_generator
from patcher.pipeline.model_targets import check_targets_and_write_onnx
from patcher.pipeline.precision import choose_precision, stock_fp16_findings
from patcher.pipeline.preparing import Lowered, Prepared, capture_and_lower, prove_in_torch
from patcher.pipeline.proving import prove, prove_state, proved_sizes
from patcher.pipeline.quantized_files import (
    check_calibration,
    quantization_of,
    quantized_if_wanted,
    ready_to_quantize,
)
from patcher.pipeline.reporting import reporting
from patcher.pipeline.through_pnnx import through_pnnx
from patcher.pipeline.writing import ONNX, Proved, bundle_of, write
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.sources.spec import GENERATE, ExportSpec
from patcher.sources.subject import Subject
from patcher.targets.registry import export_targets
from patcher.tasks.entry_point import EntryPoint
from patcher.tasks.forward import entry_points
from patcher.tasks.generate.task import Generating
from patcher.toolchain.emit import avoid_faults_in_trace, trace_program
from patcher.toolchain.files import scratch_folder
from patcher.verify.faults import fixed_shapes
from patcher.verify.input_limits import input_limits
from patcher.verify.pinned_axes import pin_misleading_axes

Destinations = Mapping[str, Path]


@dataclass(frozen=True)
class Converted:
    prepared: Prepared  # of the first entry point
    report: Report


def convert(
    subject: Subject, spec: ExportSpec, destinations: Destinations, notes: Sequence[Finding] = ()
) -> Converted:
    """Writes to `destinations` only once ncnn has matched the model."""
    with reporting(subject, spec) as report, scratch_folder(0) as scratch:
        report.findings += notes
        if spec.quantization:
            check_calibration(subject, spec.quantization)
        task = Generating(subject, report) if spec.task == GENERATE else None
        graphs = {
            entry.name: _convert_entry(entry, spec, destinations, scratch / entry.name, report)
            for entry in (task.entry_points() if task else entry_points(subject))
        }
        first = next(iter(graphs.values()))
        if task:
            bundle = bundle_generator(task, graphs, spec, scratch, report)
        else:
            bundle = bundle_of(quantized_if_wanted(first, spec, report), destinations)
        if destinations:
            write(bundle, subject, destinations, spec, report)
    return Converted(first.built.prepared, report)


def _convert_entry(
    entry: EntryPoint, spec: ExportSpec, destinations: Destinations, folder: Path, report: Report
) -> Proved:
    """Sizes that were added to the user's are given up if they are what fails."""
    earlier, own_spec = deepcopy(report), entry.adjusted(spec)
    lowered = capture_and_lower(entry.subject, own_spec, report, widen=entry.takes_random_inputs)
    if len(lowered.examples) > len(entry.subject.examples):
        with suppress(ExportError):
            return _convert_lowered(lowered, entry, spec, destinations, folder, report)
        vars(report).update(vars(earlier))
        shutil.rmtree(folder, ignore_errors=True)
        lowered = capture_and_lower(entry.subject, own_spec, report)
    return _convert_lowered(lowered, entry, spec, destinations, folder, report)


def _convert_lowered(
    lowered: Lowered,
    entry: EntryPoint,
    spec: ExportSpec,
    destinations: Destinations,
    folder: Path,
    report: Report,
) -> Proved:
    # A generator's graphs are repeated and timed once they are joined.
    spec = replace(spec, repeat=0, profile=False) if spec.task else spec
    targets, spec = export_targets(spec), entry.adjusted(spec)
    lowered = lowered if entry.takes_random_inputs else replace(lowered, others=[])
    built = through_pnnx(lowered, spec, destinations, folder, report)
    onnx_files = check_targets_and_write_onnx(
        built.prepared, targets, spec, folder, destinations.get(ONNX), report
    )
    net = keep_packing_in_reshapes(built.net, built.batched_inputs)
    if any(faults_in(net, {})):
        example = built.prepared.tests.trials[0]
        net = avoid_faults(net, fixed_shapes(built.written(net).runner(), example))
    built = replace(built, net=with_initial_states(net, built.prepared.subject))
    is_quantized = quantization_of(built.prepared.subject, spec)
    built = replace(
        built, net=ready_to_quantize(built) if is_quantized else entry.in_float(built.net)
    )
    choice = choose_precision(built, targets, spec)
    built = choice.built
    prove(choice.runs, built.route, built.prepared.tests, targets, spec, report)
    prove_state(built.prepared, choice.runs, spec, report)
    choice.describe_in(report, name_every_module=spec.record_layers)
    valid = proved_sizes(built, choice.runs, spec) if destinations else built.valid
    manifest = replace(built.manifest(valid), fp16=choice.has_fp16)
    if entry.takes_random_inputs:
        limits = input_limits(built.prepared.captured, built.prepared.tests.inputs, manifest.fp16)
        pairs = zip(manifest.inputs, limits, strict=True)
        inputs = [blob if blob.role else replace(blob, largest=limit) for blob, limit in pairs]
        manifest = replace(manifest, inputs=inputs)
    return Proved(built, choice.precision, choice.runs.files, manifest, onnx_files)


def convert_to_trace(
    subject: Subject, spec: ExportSpec, in_ncnn: bool, as_saved: Callable[[Any, Any], Any]
) -> tuple[Converted, Any]:
    """The user takes the trace to stock pnnx, so what is proved is pnnx's net, with no pass."""
    with reporting(subject, spec) as report, scratch_folder(0) as scratch:
        if not in_ncnn:
            prepared = prove_in_torch(subject, spec, report, has_loader=False)
            pin_misleading_axes(subject, prepared.program)
            avoid_faults_in_trace(prepared.program)
            traced = trace_program(prepared.program, subject.examples[0])
            return Converted(prepared, report), as_saved(prepared, traced)
        lowered = capture_and_lower(subject, spec, report, has_loader=False)
        if report.ok:
            pin_misleading_axes(subject, lowered.program)
            avoid_faults_in_trace(lowered.program)
        built = through_pnnx(lowered, spec, {}, scratch / "trace", report, as_saved)
        prove(built.written(built.net), built.route, built.prepared.tests, [], spec, report)
        report.findings += stock_fp16_findings(built, spec)
        raise_errors(report)
    return Converted(built.prepared, report), built.saved


def patch_model(subject: Subject, spec: ExportSpec) -> Converted:
    with reporting(subject, spec) as report:
        return Converted(prove_in_torch(subject, spec, report, has_loader=False), report)
