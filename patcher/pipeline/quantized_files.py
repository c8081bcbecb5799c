"""From a graph whose float files are proved to its quantised files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from patcher.diagnose.layer_table import layer_origins
from patcher.errors import ExportError
from patcher.net.net import Net
from patcher.net.quantizing.preparing import with_attention_apart, with_gemms
from patcher.net.survey import shapes_in
from patcher.pipeline.calibrating import Bench, fitted, split
from patcher.pipeline.judging import judge
from patcher.pipeline.proving import layer_times
from patcher.pipeline.quantizing import FloatGraph, quantize
from patcher.pipeline.through_pnnx import Built
from patcher.pipeline.writing import Proved
from patcher.report.findings import Finding
from patcher.report.summary import QuantizationSummary, Report
from patcher.runtime.manifest import STATE
from patcher.sources.calibration import Calibration, is_causal
from patcher.sources.spec import ExportSpec, Quantization
from patcher.sources.subject import Subject
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import NcnnRunner
from patcher.verify.quality import NOISE

OLDEST_NCNN = "1.0.20261020"  # earlier ones read weights in blocks otherwise, and answer with NaN
_NOISIER_THAN_ITS_FILE = 2  # in power


def check_calibration(subject: Subject, wanted: Quantization) -> None:
    """Before the long work. An iterable from Python may not bear being read twice."""
    if isinstance(wanted.calibration, str | os.PathLike):
        next(iter(Calibration(subject, wanted, [])), None)


def quantization_of(subject: Subject, spec: ExportSpec) -> Quantization | None:
    """A quantised file goes back to int8 unasked, unless it is to be calibrated anew."""
    wanted = spec.quantization or Quantization("int8")
    if subject.rounding_noise is None or wanted.calibration is not None or wanted.bits != 8:
        return spec.quantization
    allowed = max(1, _NOISIER_THAN_ITS_FILE * subject.rounding_noise / NOISE.goal)
    return replace(wanted, max_loss=wanted.max_loss * allowed, is_restored=True)


def ready_to_quantize(built: Built) -> Net:
    """Still in float, so that this form is the one that is proved."""
    survey = built.written(built.net).runner().survey(built.prepared.tests.trials[0].arrays)
    return with_attention_apart(with_gemms(built.net, shapes_in(survey)))


def quantized_if_wanted(graph: Proved, spec: ExportSpec, report: Report) -> Proved:
    """For a model that is one graph."""
    if not (wanted := quantization_of(graph.built.prepared.subject, spec)):
        return graph
    try:
        return _quantized_alone(graph, wanted, spec, report)
    except ExportError as error:
        if spec.quantization:
            raise
        report.quantization, why = None, error.findings[0].message
        advice = "`--quantize int8 --calibration` quantises it anew, from samples"
        message = "the file is quantised, but the ncnn files are in float"
        report.findings.append(Finding("quantize", message, "warning", why=why, next=advice))
        return graph


def _quantized_alone(
    graph: Proved, wanted: Quantization, spec: ExportSpec, report: Report
) -> Proved:
    has_state = any(blob.role == STATE for blob in graph.manifest.inputs)
    bench, subject = (
        Bench(graph.built.folder, spec.timeout, has_state),
        graph.built.prepared.subject,
    )
    if wanted.calibration is None:
        example, *calibration = stored_samples(graph, None, bench, spec)
        held_out = [example]
    else:
        given = Calibration(subject, wanted, report.findings)
        calibration, held_out = split(stored_samples(graph, given, bench, spec), has_state)
    summary = QuantizationSummary(wanted.kind)
    floats = float_graph(graph, is_causal(subject.root), spec)
    floats = replace(floats, is_signal=wanted.is_restored)
    result = quantized(graph, floats, calibration, bench, summary, wanted, spec)
    files = NcnnFiles.write(
        result.precision.applied_to(result.built.net), result.manifest, bench.folder
    )
    quality = partial(floats.quality, held_out, slack=wanted.slack)
    after = calibration if has_state else ()
    judge(graph.files, files, held_out, quality, summary, bench, wanted, spec, report, after)
    forms = result.precision.quantized
    report.layers = [
        replace(x, precision=forms[x.name].name) if x.name in forms else x for x in report.layers
    ]
    if spec.profile:
        origins = {x.name: x.origin for x in floats.net}
        origins |= {x.name: origins[name] for name, form in forms.items() for x in form.layers}
        report.profile = layer_times(files, graph.built.prepared.tests.trials[0], [origins], spec)
    return replace(result, files=files)


def stored_samples(
    graph: Proved, given: Iterable[Mapping[str, Tensor]] | None, bench: Bench, spec: ExportSpec
) -> list[Path]:
    """Each with every input of the graph. With none given, they are those of the test set."""
    prepared, manifest = graph.built.prepared, graph.manifest
    trials = [dict(zip(prepared.subject.names, x, strict=True)) for x in prepared.tests.inputs]
    samples = bench.stored(
        fitted(trials if given is None else given, trials[0], manifest), spec.on_step
    )
    if given is not None and any(blob.role for blob in manifest.inputs):
        bench.ask("complete", graph.files, samples)
    return samples


def float_graph(graph: Proved, is_language: bool, spec: ExportSpec) -> FloatGraph:
    prepared, net = graph.built.prepared, graph.built.net
    example = prepared.tests.trials[0]
    survey = NcnnRunner(graph.files, spec.timeout).survey(example.arrays)
    net = net.with_origins(layer_origins(net.layers, survey, prepared.program, example.inputs))
    return FloatGraph(net, graph.built.manifest(), shapes_in(survey), is_language)


def quantized(
    graph: Proved,
    floats: FloatGraph,
    samples: Sequence[Path],
    bench: Bench,
    summary: QuantizationSummary,
    wanted: Quantization,
    spec: ExportSpec,
) -> Proved:
    """Its `files` are still the float ones. It adds its layers to `summary`."""
    result = quantize(floats, graph.precision, samples, bench, wanted, spec)
    summary.layers += len(result.precision.quantized)
    summary.left_in_float += result.left_in_float
    summary.costliest += result.costliest()
    manifest = replace(graph.manifest, oldest_ncnn=OLDEST_NCNN)
    return replace(graph, precision=result.precision, manifest=manifest)
