"""Each graph is calibrated on its real inputs from all steps, and they are judged together."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

from patcher.devices.arrays import Arrays, read_arrays
from patcher.errors import UsageError
from patcher.precision.quantize.choosing import FloatGraph
from patcher.precision.quantize.forms import can_quantize
from patcher.precision.quantize.goals import Calibrated
from patcher.precision.quantize.quality import Kind, Quality, kind_of
from patcher.precision.quantize.samples import split, stored, stored_for
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.runtime.pipelines import as_case
from patcher.sources.calibration import Calibration, with_tensors
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.tasks.pipeline.cases import Case
from patcher.tasks.pipeline.exploring import Explorer
from patcher.tasks.pipeline.running import InTorch, Samples
from patcher.tasks.plan import Converted
from patcher.verify.proof import Workspace

_MOST_CALLS = 96  # of one graph, that calibrate it
_SHARES = 1, 1 / 4, 1 / 16


def calibrated(
    found: Explorer,
    subject: Subject,
    parts: Sequence[Converted],
    wanted: Quantization,
    workspace: Workspace,
) -> Calibrated:
    findings, samples, methods = list[Finding](), Samples(_MOST_CALLS), [*found.methods.values()]
    calls = held_out = [(n, case) for n, each in enumerate(found.each) for case in each.cases]
    if wanted.calibration is not None:
        calls, held_out = split([*_given(found, subject, wanted, findings)])
    for number, (place, case) in enumerate(calls, 1):
        step(f"Running the pipeline on calibration sample {number}")
        try:
            interpreter = InTorch(found.partition, found.tokenizers, case.seed, samples.note)
            interpreter.results(methods[place], case.values)
        except UsageError as error:
            raise UsageError(f"{case.label}: {error}") from None

    def floats(part: Converted) -> FloatGraph | None:
        graph, names = part.graph, part.prepared.subject.names
        may = (can_quantize(x) and graph.precision.may_quantize(x.name) for x in graph.net)
        if not (any(may) and (drawn := samples.drawn[graph.ports.name])):
            return None
        given = (dict(zip(names, inputs, strict=True)) for inputs in drawn)
        paths = stored_for(graph, part.prepared, given, workspace)
        return FloatGraph(graph.net, graph.ports, part.choice.shapes, paths, False, True, True)

    def quality(
        cases: Iterable[Path], expected: Iterable[Arrays], actual: Iterable[Arrays], slack: float
    ) -> Quality:
        total = Quality(slack)
        for path, wants, results in zip(cases, expected, actual, strict=True):
            outputs = methods[read_arrays(path)[0][0]].outputs
            for name, want, got in zip(outputs, wants, results, strict=True):
                is_float = want.dtype.kind == "f"
                total.add(
                    name, Kind.SIGNAL if is_float else kind_of(name, want, False, False), want, got
                )
        return total

    cases = (as_case(place, methods[place], case.seed, case.values) for place, case in held_out)
    paths = stored(cases, workspace.folder)
    return Calibrated([*map(floats, parts)], paths, quality, findings, shares=_SHARES)


def _given(
    found: Explorer, subject: Subject, wanted: Quantization, findings: list[Finding]
) -> Iterator[tuple[int, Case]]:
    """Files give only the tensors of the first function, and its examples give the rest in turn."""
    names, first = [*found.methods], found.each[0]
    if isinstance(wanted.calibration, str | os.PathLike):
        read, others = Calibration(subject, wanted), cycle(x for x in first.cases if x.is_needed)
        for number, (tensors, other) in enumerate(zip(read, others, strict=False), 1):
            yield 0, Case(f"calibration sample {number}", other.values | tensors, seed=number)
        findings += read.findings
        return
    for number, sample in enumerate(wanted.calibration, 1):
        label = f"calibration sample {number}"
        if names[1:] and not (isinstance(sample, dict) and sample.keys() <= set(names)):
            raise UsageError(f"{label} must be a dict of inputs by method, as the example is")
        for name, inputs in sample.items() if names[1:] else [(names[0], sample)]:
            try:
                values = found.each[names.index(name)].entry.values_of(with_tensors(inputs))
            except UsageError as error:
                raise UsageError(f"{label}: {error}") from None
            yield names.index(name), Case(label, values, seed=number)
