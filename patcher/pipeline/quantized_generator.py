"""Quantises a generator's graphs one by one, and judges them together on whole texts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from patcher.net.layers import Layer
from patcher.net.linear import is_linear_gemm
from patcher.pipeline.calibrating import Bench, Results, split
from patcher.pipeline.judging import judge
from patcher.pipeline.quantized_files import float_graph, quantized, stored_samples
from patcher.pipeline.quantizing import FloatGraph
from patcher.pipeline.writing import Proved
from patcher.report.summary import QuantizationSummary, Report
from patcher.sources.calibration import Calibration
from patcher.sources.spec import ExportSpec, Quantization
from patcher.tasks.generate.task import DECODER, Generating
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.samples import read_sample
from patcher.verify.quality import Kind, Quality

_MOST_TEXTS = 48
_TOKENS_JUDGED = {8: 1024, 4: 256}  # by bits; ncnn's 4-bit kernels are slow


def quantized_generator(
    task: Generating,
    graphs: Mapping[str, Proved],
    floats: NcnnFiles,
    join: Callable[[Mapping[str, Proved]], NcnnFiles],
    wanted: Quantization,
    spec: ExportSpec,
    report: Report,
) -> NcnnFiles:
    bench, summary = Bench(floats.folder.parent, spec.timeout), QuantizationSummary(wanted.kind)
    given = Calibration(task.subject, wanted, report.findings)
    inputs = task.made_up_inputs() if wanted.calibration is None else islice(given, _MOST_TEXTS)
    spec.on_step("Reading the calibration data")
    calibration, held_out = split([task.text_for(each) for each in inputs])
    results = {}
    for name, graph in graphs.items():
        calls = task.calls_for(calibration) if name == DECODER else (x.source for x in calibration)
        samples, plain = (
            stored_samples(graph, calls, bench, spec),
            float_graph(graph, name == DECODER, spec),
        )
        measured = _at_every_position(plain) if name == DECODER else plain
        results[name] = quantized(graph, measured, samples, bench, summary, wanted, spec)

    totals = accumulate((text.ids.shape[1] for text in held_out), initial=0)
    judged = [
        x for x, total in zip(held_out, totals, strict=False) if total < _TOKENS_JUDGED[wanted.bits]
    ]
    arrays = ({"prompt": x.ids[:, :1], "rest": x.ids[:, 1:], **x.source} for x in judged)
    texts: list[Path] = bench.stored(
        ({k: x.numpy() for k, x in each.items()} for each in arrays), spec.on_step
    )

    def quality_of(expected: Results, actual: Results) -> Quality:
        quality = Quality(wanted.slack)
        for path, want, got in zip(texts, expected, actual, strict=True):
            following = read_sample(path)["rest"][0].tolist()
            quality.add("logits", Kind.LANGUAGE, want["logits"], got["logits"], following)
        return quality

    files = join(results)
    judge(floats, files, texts, quality_of, summary, bench, wanted, spec, report)
    return files


def _at_every_position(graph: FloatGraph) -> FloatGraph:
    """The decoder gives only the last logits. With all of them, one call tells as much as many."""
    ids, logits = graph.manifest.inputs[0], graph.manifest.outputs[0]
    head = graph.net.writers[logits.blob]
    while head.inputs and not is_linear_gemm(head):
        head = graph.net.writers[head.inputs[0]]
    if not head.inputs or (crop := graph.net.writers[head.inputs[0]]).kind != "Crop":
        return replace(graph, manifest=replace(graph.manifest, outputs=[logits]))
    whole = Layer("Noop", crop.name, crop.inputs[:1], crop.outputs)
    net = graph.net.rewritten(lambda layer: [whole if layer is crop else layer])
    logits = replace(
        logits, blob=head.outputs[0], shape=[*ids.shape, head.setting(8)], batch_axis=0
    )
    return replace(graph, net=net, manifest=replace(graph.manifest, outputs=[logits]))
