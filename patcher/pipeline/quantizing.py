"""The stage that adds quantised forms to a graph's precision, once its float net is proved."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from patcher.errors import ExportError
from patcher.net.kinds import MOVE_VALUES, Shapes, multiply_adds
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import Form, Precision
from patcher.net.quantizing.activations import Activations
from patcher.net.quantizing.forms import can_quantize, forms_of
from patcher.net.quantizing.ladder import Candidate, Ladder
from patcher.net.quantizing.own_scales import forms_within_clips
from patcher.net.requantizing import CONVOLUTIONS
from patcher.pipeline.calibrating import Bench, Results
from patcher.report.findings import Finding
from patcher.report.summary import CostlyLayer
from patcher.runtime.manifest import Manifest
from patcher.sources.spec import ExportSpec, Quantization
from patcher.toolchain.samples import read_sample
from patcher.verify.quality import Kind, Quality, kind_of

_MARGIN = 0.7  # of the goal. It is the only one, and is there because other samples will judge.
_MOST_ROUNDS, _MOST_SEARCHED, _MOST_PROBED, _LAYERS_SHOWN = 6, 64, 16, 8
# Multiply-adds that each run of the search, and all the probes together, may take.
_SEARCH_WORK, _PROBE_WORK = 1.5e11, 4e11
_FEW_CONVOLUTIONS = 0.1  # of the work, which may stay in float for want of calibration


@dataclass(frozen=True)
class FloatGraph:
    net: Net
    manifest: Manifest
    shapes: Shapes  # on the example
    is_language: bool  # it predicts each next token of its first input
    is_signal: bool = False  # its outputs are judged by their noise, whatever they mean

    def quality(
        self, samples: Iterable[Path], expected: Results, actual: Results, slack: float
    ) -> Quality:
        quality, own = Quality(slack), [blob for blob in self.manifest.outputs if not blob.role]
        for path, want, got in zip(samples, expected, actual, strict=True):
            ids = next(iter(read_sample(path).values()))
            for blob in own:
                values, is_float = want[blob.name], blob.model_dtype.startswith("float")
                kind = kind_of(blob.name, values, is_float, self._ends_in_linear(blob.blob))
                if self.is_signal:
                    quality.add(blob.name, Kind.SIGNAL, values, got[blob.name])
                elif self.is_language and kind is Kind.LOGITS:
                    is_whole = ids.shape == values.shape[:-1] and len(ids) == 1
                    following = ids[0, 1:].astype(int).tolist() if is_whole else ()
                    quality.add(blob.name, Kind.LANGUAGE, values, got[blob.name], following)
                else:
                    quality.add(blob.name, kind, values, got[blob.name])
        return quality

    def _ends_in_linear(self, blob: str) -> bool:
        while (writer := self.net.writers[blob]).kind in MOVE_VALUES:
            blob = writer.inputs[0]
        return writer.kind in ("Gemm", "InnerProduct", *CONVOLUTIONS)


@dataclass(frozen=True)
class Quantized:
    net: Net  # in float
    precision: Precision
    harms: dict[str, float]  # by layer, as quantised
    left_in_float: list[str]

    def costliest(self) -> list[CostlyLayer]:
        total, places = sum(self.harms.values()) or 1, {x.name: x.origin.place for x in self.net}
        worst = sorted(self.harms, key=lambda name: -self.harms[name])[:_LAYERS_SHOWN]
        forms = self.precision.quantized
        return [
            CostlyLayer(n, places.get(n, ""), forms[n].name, self.harms[n] / total) for n in worst
        ]


def quantize(
    graph: FloatGraph,
    precision: Precision,
    samples: Sequence[Path],
    bench: Bench,
    wanted: Quantization,
    spec: ExportSpec,
) -> Quantized:
    """Without calibration, `samples` only rank the layers. No range is ever taken from them."""
    net, seen = graph.net, dict[str, Activations]()
    names = {x.name for x in net if can_quantize(x) and precision.may_quantize(x.name)}
    work = {layer.name: multiply_adds(layer, graph.shapes) for layer in net}
    if wanted.calibration is not None:
        spec.on_step(f"Calibrating on {len(samples)} samples")
        fitted = samples
        if wanted.bits == 4 or any(x.kind in CONVOLUTIONS for x in net if x.name in names):
            # GPTQ fits its samples so well that they would mislead the search.
            fitted, samples = [x for i, x in enumerate(samples) if i % 3], samples[::3]
        seen = _calibrated(graph, names, fitted, bench, wanted.bits)
    elif wanted.bits == 8 and not wanted.is_restored:
        _require_few_convolutions([x for x in net if x.name in names], work)
    spec.on_step("Rounding the weights")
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

    with bench.written(net, graph.manifest) as floats:
        spec.on_step(f"Measuring the harm of each of {len(forms)} layers")
        probed = _affordable(
            samples, graph, sum(work.values()) * len(forms) / 2, _PROBE_WORK, _MOST_PROBED
        )
        with ExitStack() as stack:
            variants = [
                stack.enter_context(bench.written(_trial_net(net, rung), graph.manifest)).manifest
                for rung in _rungs(forms)
            ]
            harms = bench.ask(
                "harms", floats, probed, variants, {n: len(x) for n, x in forms.items()}
            )
        candidates = [
            Candidate(x, forms[x.name], harms[x.name], work[x.name]) for x in net if x.name in forms
        ]
        ladder, position = Ladder(candidates, 2 if precision.fp16_weights else 4), 0
        searched = _affordable(samples, graph, sum(work.values()), _SEARCH_WORK, _MOST_SEARCHED)
        expected = bench.results(floats, searched)
        for number in range(1, _MOST_ROUNDS + 1):
            spec.on_step(f"Finding the layers that need more bits, run {number}")
            with bench.written(_trial_net(net, ladder.forms_at(position)), graph.manifest) as files:
                loss = graph.quality(
                    searched, expected, bench.results(files, searched), wanted.slack
                ).estimate()
            if loss <= _MARGIN or not (later := ladder.after(position, _MARGIN / loss)):
                break
            position = later
    chosen = ladder.forms_at(position)
    left = [name for name in forms if name not in chosen]
    return Quantized(
        net,
        replace(precision, quantized={**precision.quantized, **chosen}),
        ladder.harms_at(position),
        left,
    )


def _calibrated(
    graph: FloatGraph, names: set[str], samples: Sequence[Path], bench: Bench, bits: int
) -> dict[str, Activations]:
    readers = [x.name for x in graph.net if x.name in names and x.kind != "Embed"]
    with bench.written(graph.net, graph.manifest) as files:
        return bench.ask("activations", files, samples, readers, bits == 4)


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
    def change(layer: Layer) -> Sequence[Layer]:
        if not (form := forms.get(layer.name)):
            return [layer]
        return [form.stand_in] if form.stand_in else form.layers

    return net.rewritten(change)


def _affordable(
    samples: Sequence[Path], graph: FloatGraph, work: float, budget: float, most: int
) -> list[Path]:
    """Spread over the samples, or else the smallest one. `work` is that for the example."""
    usual, chosen = max(graph.shapes["in0"][-1] if graph.manifest.sizes else 1, 1), []
    sizes = {}
    for path in samples[:: -(-len(samples) // most)]:
        first = next(iter(read_sample(path).values()))
        sizes[path] = work * (first.shape[-1] / usual if graph.manifest.sizes and first.ndim else 1)
        if sizes[path] <= budget:
            chosen.append(path)
            budget -= sizes[path]
    return chosen or [min(sizes, key=sizes.__getitem__)]
