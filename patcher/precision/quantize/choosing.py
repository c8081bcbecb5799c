"""The stage that adds quantised forms to a graph's precision, once its float net is proved."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from patcher.bundle.bundle import Graph
from patcher.bundle.files import Files
from patcher.devices.arrays import Arrays, read_arrays
from patcher.errors import ExportError
from patcher.net.kinds import MOVE_VALUES, Shapes, multiply_adds
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import Form, Reason
from patcher.net.requantizing import CONVOLUTIONS
from patcher.precision.quantize.activations import Activations
from patcher.precision.quantize.forms import can_quantize, forms_of
from patcher.precision.quantize.ladder import Candidate, Ladder
from patcher.precision.quantize.own_scales import forms_within_clips
from patcher.precision.quantize.quality import Kind, Quality, kind_of
from patcher.precision.quantize.samples import MEASURING
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.report.summary import CostlyLayer
from patcher.runtime.manifest import Ports
from patcher.sources.spec import Quantization
from patcher.verify.proof import Workspace
from patcher.verify.trials import Trial

_OLDEST_NCNN = "1.0.20261020"  # earlier ones read weights in blocks otherwise, and answer with NaN
_MARGIN = 0.7  # of the goal. It is the only one, and is there because other samples will judge.
_MOST_ROUNDS, _MOST_SEARCHED, _MOST_PROBED, _LAYERS_SHOWN = 6, 64, 16, 8
# Multiply-adds that each run of the search, and all the probes together, may take.
_SEARCH_WORK, _PROBE_WORK = 1.5e11, 4e11
_FEW_CONVOLUTIONS = 0.1  # of the work, which may stay in float for want of calibration


@dataclass(frozen=True)
class FloatGraph:
    """A graph as it is measured, which need not be as it is called."""

    net: Net
    ports: Ports
    shapes: Shapes  # on the example
    samples: Sequence[Path]
    is_language: bool  # it predicts each next token of its first input
    is_signal: bool = False  # its outputs are judged by their noise, whatever they mean
    is_raw: bool = False  # each sample brings its own state

    def quality(
        self,
        samples: Iterable[Path],
        expected: Iterable[Arrays],
        actual: Iterable[Arrays],
        slack: float,
    ) -> Quality:
        quality = Quality(slack)
        for path, want, got in zip(samples, expected, actual, strict=True):
            ids = read_arrays(path)[0]
            for blob, values, result in zip(self.ports.outputs, want, got, strict=True):
                if blob.role:
                    continue
                is_float = blob.model_dtype.startswith("float")
                kind = kind_of(blob.name, values, is_float, self._ends_in_linear(blob.blob))
                if self.is_signal:
                    quality.add(blob.name, Kind.SIGNAL, values, result)
                elif self.is_language and kind is Kind.LOGITS:
                    is_whole = ids.shape == values.shape[:-1] and len(ids) == 1
                    following = ids[0, 1:].astype(int).tolist() if is_whole else ()
                    quality.add(blob.name, Kind.LANGUAGE, values, result, following)
                else:
                    quality.add(blob.name, kind, values, result)
        return quality

    def _ends_in_linear(self, blob: str) -> bool:
        while (writer := self.net.writers[blob]).kind in MOVE_VALUES:
            blob = writer.inputs[0]
        return writer.kind in ("Gemm", "InnerProduct", *CONVOLUTIONS)


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    harms: dict[str, float]  # by layer, as quantised
    left_in_float: list[str]

    def costliest(self) -> list[CostlyLayer]:
        total = sum(self.harms.values()) or 1
        places = {x.name: x.origin.place for x in self.graph.net}
        worst = sorted(self.harms, key=lambda name: -self.harms[name])[:_LAYERS_SHOWN]
        forms = self.graph.precision.quantized
        return [
            CostlyLayer(n, places.get(n, ""), forms[n].name, self.harms[n] / total) for n in worst
        ]


def quantize(
    own: Graph, graph: FloatGraph, wanted: Quantization, workspace: Workspace
) -> Quantized:
    """Without calibration, the samples only rank the layers. No range is ever taken from them."""
    net, samples, precision, here = graph.net, graph.samples, own.precision, workspace.here
    seen = dict[str, Activations]()

    @contextmanager
    def written(forms: dict[str, Form]) -> Iterator[Files]:
        yield (files := Files.of_net(_trial_net(net, forms), graph.ports, workspace.folder))
        shutil.rmtree(files.folder)

    names = {x.name for x in net if can_quantize(x) and precision.may_quantize(x.name)}
    work = {layer.name: multiply_adds(layer, graph.shapes) for layer in net}
    if wanted.calibration is not None:
        step(f"Calibrating on {len(samples)} samples")
        fitted = samples
        if wanted.bits == 4 or any(x.kind in CONVOLUTIONS for x in net if x.name in names):
            # GPTQ fits its samples so well that they would mislead the search.
            fitted, samples = [x for i, x in enumerate(samples) if i % 3], samples[::3]
        readers = [x.name for x in net if x.name in names and x.kind != "Embed"]
        with written({}) as files:
            seen = here.ask(f"{MEASURING}:activations", files, fitted, readers, wanted.bits == 4)
    elif wanted.bits == 8 and not wanted.is_restored:
        on_pictures = (x for x in net if x.name in names and graph.shapes[x.inputs[0]][-2] > 1)
        _require_few_convolutions([*on_pictures], work)
    step("Rounding the weights")
    forms = {
        x.name: forms_within_clips(net, x)
        if wanted.is_restored and x.kind in CONVOLUTIONS
        else forms_of(net, x, seen.get(x.name), wanted.bits)
        for x in net
        if x.name in names
    }
    if not (forms := {name: each for name, each in forms.items() if each}):
        kinds = "linear layer" if wanted.bits == 4 else "2-D convolution, linear layer"
        raise ExportError([Finding("quantize", f"the model has no {kinds} or table to quantise")])

    with written({}) as floats:
        step(f"Measuring the loss from each of {len(forms)} layers")
        probed = _affordable(
            samples, graph, sum(work.values()) * len(forms) / 2, _PROBE_WORK, _MOST_PROBED
        )
        with ExitStack() as stack:
            variants = [stack.enter_context(written(rung)).path for rung in _rungs(forms)]
            counts = {name: len(each) for name, each in forms.items()}
            harms = here.ask(f"{MEASURING}:harms", floats, probed, variants, counts)
        candidates = [
            Candidate(x, forms[x.name], harms[x.name], work[x.name]) for x in net if x.name in forms
        ]
        ladder, position = Ladder(candidates, 2 if precision.fp16_weights else 4), 0
        searched = _affordable(samples, graph, sum(work.values()), _SEARCH_WORK, _MOST_SEARCHED)
        expected = here.results(floats, searched, graph.is_raw)
        for number in range(1, _MOST_ROUNDS + 1):
            step(f"Finding the layers that need more bits, run {number}")
            with written(ladder.forms_at(position)) as files:
                actual = here.results(files, searched, graph.is_raw)
                loss = graph.quality(searched, expected, actual, wanted.slack).estimate()
            if loss <= _MARGIN or not (later := ladder.after(position, _MARGIN / loss)):
                break
            position = later
    chosen = ladder.forms_at(position)
    left = [name for name in forms if name not in chosen]
    precision = replace(precision, quantized={**precision.quantized, **chosen})
    ports = replace(own.ports, oldest_ncnn=_OLDEST_NCNN)
    result = Graph(own.net, precision, ports).written(workspace.folder)
    return Quantized(result, ladder.harms_at(position), left)


def within_fp16(result: Quantized, trials: Sequence[Trial], workspace: Workspace) -> Quantized:
    """A form scales its values, and stays in fp32 if fp16 could then not hold them."""
    graph, files = result.graph, result.graph.alone(workspace.folder)
    owners = {
        blob: name
        for name, form in graph.precision.quantized.items()
        for layer in form.layers[:-1]
        for blob in layer.outputs
        if layer.kind in ("BinaryOp", "Gemm") and name not in graph.precision.with_fp32_values
    }
    surveys = (workspace.here.survey(files, x.arrays, owners) for x in trials if owners)
    why = Reason("its quantised form has values that fp16 cannot hold", rounds_weights=True)
    kept = {owners[blob]: why for each in surveys for blob, x in each.items() if x.fp16_problem}
    graph = replace(graph, precision=graph.precision.keeping(kept))
    return replace(result, graph=graph.written(workspace.folder)) if kept else result


def _require_few_convolutions(layers: Sequence[Layer], work: dict[str, int]) -> None:
    share = sum(work[x.name] for x in layers if x.kind in CONVOLUTIONS) / max(sum(work.values()), 1)
    if share > _FEW_CONVOLUTIONS:
        message = (
            f"int8 convolutions need calibration, and they do {share:.0%} of this model's work"
        )
        why = "ranges from random inputs would not fit real ones"
        advice = "give --calibration a folder of typical images or sounds, or an .npz file"
        raise ExportError([Finding("calibration", message, why=why, next=advice)])


def _rungs(forms: dict[str, list[Form]]) -> list[dict[str, Form]]:
    count = max(map(len, forms.values()))
    return [
        {n: each[min(rung, len(each) - 1)] for n, each in forms.items()} for rung in range(count)
    ]


def _trial_net(net: Net, forms: dict[str, Form]) -> Net:
    return net.rewritten(lambda x: forms[x.name].layers if x.name in forms else [x])


def _affordable(
    samples: Sequence[Path], graph: FloatGraph, work: float, budget: float, most: int
) -> list[Path]:
    """Spread over the samples, or else the smallest one. `work` is that for the example."""
    usual, chosen = max(graph.shapes["in0"][-1] if graph.ports.sizes else 1, 1), []
    sizes = {}
    for path in samples[:: -(-len(samples) // most)]:
        first = read_arrays(path)[0]
        sizes[path] = work * (first.shape[-1] / usual if graph.ports.sizes and first.ndim else 1)
        if sizes[path] <= budget:
            chosen.append(path)
            budget -= sizes[path]
    return chosen or [min(sizes, key=sizes.__getitem__)]
