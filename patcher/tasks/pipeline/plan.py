"""The plan of a pipeline: a part for each block, and a method for each function."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from patcher.bundle.bundle import Bundle, Graph
from patcher.bundle.destinations import Destinations, with_files
from patcher.diagnose.calls import at_first_growth
from patcher.errors import ExportError, UsageError
from patcher.precision.quantize.goals import Calibrated
from patcher.report.findings import Finding
from patcher.report.summary import AppliedPatch, Report
from patcher.runtime.manifest import CONSTANTS
from patcher.runtime.pipelines import as_case, by_name
from patcher.runtime.schedule import Method
from patcher.shapes.examples import Shapes, subject_for
from patcher.sources.arguments import Call
from patcher.sources.options import Options
from patcher.sources.source import Source
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject, shapes_of
from patcher.tasks.pipeline.calibrating import calibrated
from patcher.tasks.pipeline.cases import Case
from patcher.tasks.pipeline.entries import Entries, Plain
from patcher.tasks.pipeline.exploring import Explored, Explorer
from patcher.tasks.pipeline.limits import size_limits, warnings_of
from patcher.tasks.pipeline.running import InTorch
from patcher.tasks.plan import Cases, Converted, Part, Plan
from patcher.verify.proof import Workspace
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial


class _Samples(Subject):
    is_piece = True


class Pipelines(Plan):
    movable_files, has_side_files, adds_up_errors = (), False, True

    def __init__(
        self,
        subject: Subject,
        options: Options,
        scratch: Path,
        seeks_paths: bool = True,
        by_shape: bool = False,
        last_resort: Plan | None = None,
    ) -> None:
        super().__init__(subject, options, scratch)
        assert isinstance(subject, Entries)
        self._seeks_paths, self._by_shape, self._last_resort = seeks_paths, by_shape, last_resort
        self._found = found = Explorer(subject, options.disable, seeks_paths, by_shape)
        if not found.partition.graphs:
            raise ExportError(
                [Finding("no-output", "the pipeline computes nothing for ncnn to run")]
            )
        paths = [way.path for each in found.each for way in each.ways]
        patches = [AppliedPatch(x.name, x.why, n) for x, n in paths[0].patches.items()]
        findings = [*paths[0].findings, *(x for each in found.each for x in warnings_of(each))]
        self.report = Report(findings, patches)
        self._assets = {name: scratch / f"model.{name}.json" for name in found.tokenizers.values()}
        for content, name in found.tokenizers.items():
            self._assets[name].write_text(content, encoding="utf-8")
        self._constants = found.partition.store.write(stored := scratch / f"model.{CONSTANTS}.bin")
        self._assets |= {CONSTANTS: stored} if self._constants else {}

    @staticmethod
    def subject_of(source: Source, options: Options, shapes: Shapes, shapes2: Shapes) -> Subject:
        for name in (x for x in ("state", "until", "max_count") if getattr(options, x)):
            raise UsageError(f"task=pipeline does not take `{name}`")
        if shapes or shapes2 or source.media_files:
            plain = subject_for(source, shapes, shapes2)
            first, *others = (Call(*plain.arguments.call(x)) for x in plain.examples)
            source = replace(source, inputs=first, inputs2=None, more_inputs=others)
        return Entries.of(source, options.choices)

    @staticmethod
    def cutting(
        subject: Subject, options: Options, scratch: Path, last_resort: Plan | None
    ) -> "Pipelines":
        """For a plain model."""
        entries = Entries([Plain(subject)], [subject.root])
        return Pipelines(entries, options, scratch, last_resort=last_resort)

    @property
    def has_counts(self) -> bool:
        return self._found.each[0].ways[0].path.has_counts

    @property
    def has_unsteady_phase(self) -> bool:
        return any(each.unsteady for each in self._found.each)

    def destinations(self, given: Destinations) -> Destinations:
        suffixes = {key: path.name.removeprefix("model") for key, path in self._assets.items()}
        for name in self._found.partition.graphs:
            suffixes |= {f"{name}{end}": f"_{name}.ncnn.{end}" for end in ("param", "bin")}
        return with_files(given, suffixes, without=Plan.movable_files)

    def parts(self) -> list[Part]:
        parts = []
        for name, replay in self._found.partition.graphs.items():
            if not (samples := self._found.samples.examples_for(name)):
                message = "no input reached this part with anything in it, so it cannot be proved"
                origin, advice = replay.block.runs[0][0].origin, "give an example that does"
                raise ExportError([Finding("unverifiable", message, origin=origin, next=advice)])
            first, *others = (dict(zip(replay.names, x, strict=True)) for x in samples)
            subject = _Samples(replay, Call((), first), None, (Call((), x) for x in others))
            parts.append(Part(name, subject, {}, False, is_glue=not replay.block.weights))
        return parts

    def instead(self, error: ExportError, part: Part | None) -> Plan | None:
        """First without the paths that nobody asked for, and then with a graph for each size."""
        found, ways = self._found, [way for each in self._found.each for way in each.ways]
        examples = map(found.samples.examples_for, found.partition.graphs)
        is_shared = any(shapes_of(x) != shapes_of(each[0]) for each in examples for x in each)
        is_fixed = not any(way.path.program.sizes.symbols or way.path.counts for way in ways)
        again = partial(Pipelines, self.subject, self.options, self.scratch)
        with suppress(ExportError):
            if any(not way.case.is_needed for way in ways):
                return again(False, self._by_shape, self._last_resort)
            if is_shared and is_fixed and not self._by_shape:
                return again(self._seeks_paths, True, self._last_resort)
        return self._last_resort

    def limits(self, graphs: Sequence[Graph]) -> Report:
        lines = (size_limits(self._found, each, graphs) for each in self._found.each)
        return Report(valid_sizes=[*dict.fromkeys(line for each in lines for line in each)])

    def link(self, graphs: Sequence[Graph]) -> Bundle:
        return Bundle(graphs, self._found.methods, self._assets, None, self._constants or None)

    def cases(self, of_first_part: Callable[[], Cases]) -> Cases:
        sets, cases = [], dict[int, tuple[Explored, Case]]()
        for number, each in enumerate(self._found.each):
            prefix = f"{each.entry.name}: " if self._found.each[1:] else ""
            method = self._found.methods[each.entry.name]
            trials = [each.trial_of(case, _inputs_of(number, method, case)) for case in each.cases]
            cases |= {id(x): (each, case) for x, case in zip(trials, each.cases, strict=True)}
            sets.append(TestSet([prefix + name for name in each.outputs], trials))

        def calls_in_torch(trial: Trial, watch: Callable[..., None]) -> None:
            each, case = cases[id(trial)]
            interpreter = InTorch(self._found.partition, self._found.tokenizers, case.seed, watch)
            interpreter.results(self._found.methods[each.entry.name], case.values)

        origins = {
            name: x.block.runs[0][0].origin for name, x in self._found.partition.graphs.items()
        }
        return Cases(sets, tracer=partial(at_first_growth, calls_in_torch, origins))

    def calibrated(
        self, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
    ) -> Calibrated:
        return calibrated(self._found, self.subject, parts, wanted, workspace)

    def as_module(self) -> nn.Module:
        return _Module(self._found)


class _Module(nn.Module):
    """Runs the schedule in PyTorch. It is called like the function, or as `module["name"]`."""

    def __init__(self, found: Explorer) -> None:
        super().__init__()
        self._found = found

    def __getitem__(self, name: str) -> Callable[..., Any]:
        found = self._found
        method, (each,) = found.methods[name], (x for x in found.each if x.entry.name == name)

        def call(*args: Any, **kwargs: Any) -> Any:
            interpreter = InTorch(found.partition, found.tokenizers, None)
            results = interpreter.results(method, by_name(method, args, kwargs))
            return each.ways[0].path.results.fill(map(torch.from_numpy, results))

        return call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self[next(iter(self._found.methods))](*args, **kwargs)


def _inputs_of(number: int, method: Method, case: Case) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(x)) for x in as_case(number, method, case.seed, case.values)]
