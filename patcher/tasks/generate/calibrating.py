"""A generator's graphs are calibrated one by one, and judged together on whole texts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from patcher.devices.arrays import Arrays, read_arrays
from patcher.net.layers import Layer
from patcher.net.linear import is_linear_gemm
from patcher.net.settings import Gemm
from patcher.precision.quantize.choosing import FloatGraph
from patcher.precision.quantize.goals import Calibrated
from patcher.precision.quantize.quality import Kind, Quality
from patcher.precision.quantize.samples import split, stored, stored_for
from patcher.report.progress import step
from patcher.sources.calibration import Calibration
from patcher.sources.spec import Quantization
from patcher.tasks.generate.task import Generating
from patcher.tasks.plan import Converted
from patcher.verify.proof import Workspace

_MOST_TEXTS, _TOKENS_JUDGED = 48, 1024


def calibrated(
    task: Generating, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
) -> Calibrated:
    step("Reading the calibration data")
    given = Calibration(task.subject, replace(wanted, any_length=True))
    inputs = task.made_up_inputs() if wanted.calibration is None else islice(given, _MOST_TEXTS)
    texts, held_out = split([task.text_for(each) for each in inputs])
    graphs = []
    for part, calls in zip(parts, (task.calls_for(texts), (x.source for x in texts)), strict=False):
        samples = stored_for(part.graph, part.prepared, calls, workspace)
        graphs.append(
            FloatGraph(part.graph.net, part.graph.ports, part.choice.shapes, samples, False)
        )
    totals = accumulate((text.ids.shape[1] for text in held_out), initial=0)
    judged = (x for x, n in zip(held_out, totals, strict=False) if n < _TOKENS_JUDGED)
    cases = ([x.numpy() for x in (t.ids[:, :1], t.ids[:, 1:], *t.source.values())] for t in judged)
    graphs[0] = _at_every_position(replace(graphs[0], is_language=True, is_raw=True))
    return Calibrated(graphs, stored(cases, workspace.folder), _quality, given.findings)


def _quality(
    texts: Iterable[Path], expected: Iterable[Arrays], actual: Iterable[Arrays], slack: float
) -> Quality:
    quality = Quality(slack)
    for path, (want,), (got,) in zip(texts, expected, actual, strict=True):
        quality.add("logits", Kind.LANGUAGE, want, got, read_arrays(path)[1][0].tolist())
    return quality


def _at_every_position(graph: FloatGraph) -> FloatGraph:
    """The decoder gives only the last logits. With all of them, one call tells as much as many."""
    ids, logits = graph.ports.inputs[0], graph.ports.outputs[0]
    head = graph.net.writers[logits.blob]
    while head.inputs and not is_linear_gemm(head):
        head = graph.net.writers[head.inputs[0]]
    if not head.inputs or (crop := graph.net.writers[head.inputs[0]]).kind != "Crop":
        return replace(graph, ports=replace(graph.ports, outputs=[logits]))
    whole = Layer("Noop", crop.name, crop.inputs[:1], crop.outputs)
    net = graph.net.rewritten(lambda layer: [whole if layer is crop else layer])
    shape = [*ids.shape, head.setting(Gemm.N)]
    logits = replace(logits, blob=head.outputs[0], shape=shape, batch_axis=0)
    return replace(graph, net=net, ports=replace(graph.ports, outputs=[logits]))
