"""Tells which layers were kept in fp32, and what that costs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patcher.bundle.bundle import Bundle, Graph
from patcher.devices.device import Device
from patcher.net.kinds import is_product, multiply_adds
from patcher.net.round_trips import cause_of, round_trips
from patcher.precision.choosing import Choice
from patcher.report.findings import Finding
from patcher.report.summary import KeptLayer, LayerRecord, PrecisionSummary, Report

_USUAL_SHARE = 0.9  # of the multiply-adds in fp16; less is worth a warning


def is_costly(graph: Graph) -> bool:
    """If so, the summary needs each layer's origin and shape, which take a run to find."""
    kept = ((x, why) for x in graph.net if (why := graph.precision.in_fp32.get(x.name)))
    return any(is_product(x) or why.is_unusual or why.is_measured for x, why in kept)


def precision_report(choices: Sequence[Choice], devices: Sequence[Device]) -> Report:
    """`devices` are those on which the files were proved."""
    shares, work, listed, findings = [], [], [], []
    predicted = max(choice.predicted_error for choice in choices)
    for graph, shapes in ((choice.graph, choice.shapes) for choice in choices):
        kept = graph.precision.in_fp32
        shares.append(graph.precision.fp16_share(graph.net, shapes) if shapes else 1)
        is_known = shapes or not any(map(is_product, graph.net))
        work.append(sum(multiply_adds(x, shapes) for x in graph.net) if is_known else None)
        for x in (layer for layer in graph.net if layer.name in kept):
            listed.append(KeptLayer(x.name, x.kind, x.origin.place, kept[x.name].text))
            if kept[x.name].is_unusual:
                message = f"{x.name} is kept in fp32: {kept[x.name].text}"
                findings.append(Finding("fp16", message, "warning", x.origin, layer=x.name))
    ran = dict.fromkeys(f"{x.target}: run on {x.place}" for x in devices)
    prediction = f"The error in fp16 is predicted at {predicted:.2g}, by rounding on this CPU"
    evidence = "; ".join([prediction, *(ran or ["nothing ran on a device"])])
    # Of one call of each graph. Where some graph's work is not known, the least share stands.
    weights = [each for each in work if each is not None]
    is_weighed = len(weights) == len(shares) and any(weights)
    whole = float(np.average(shares, weights=weights)) if is_weighed else min(shares)
    reasons = (why for choice in choices for why in choice.graph.precision.in_fp32.values())
    if whole < _USUAL_SHARE and any(why.is_measured for why in reasons):
        message = f"fp16 changes the result too much, so {1 - whole:.0%} of the work is in fp32"
        advice = "a larger `tolerance` accepts more in fp16, which is smaller and faster"
        findings.append(Finding("fp16", message, "warning", next=advice))
    return Report(findings, precision=PrecisionSummary(whole, listed, predicted, evidence))


def with_round_trips(report: Report, bundle: Bundle) -> Report:
    """Of one call of each graph, as it is stored."""
    trips = Counter(cause_of(layer) for net in bundle.nets() for layer in round_trips(net))
    precision = report.precision and replace(report.precision, gpu_round_trips=dict(trips))
    return replace(report, precision=precision)


def with_forms(layers: Sequence[LayerRecord], bundle: Bundle) -> list[LayerRecord]:
    """The records were made of the float files."""
    forms = {n: x.name for graph in bundle.graphs for n, x in graph.precision.quantized.items()}
    return [replace(x, precision=forms.get(x.name, x.precision)) for x in layers]
