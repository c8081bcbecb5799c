"""The task `generate`: a decoder in a loop, after an encoder or the towers of its pictures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from patcher.bundle.bundle import Bundle, Graph
from patcher.bundle.destinations import Destinations
from patcher.bundle.tying import written_with_tables_once
from patcher.errors import ExportError, UsageError
from patcher.precision.quantize.goals import Calibrated
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.runtime.schedule import FORWARD, GENERATE, LOG_MEL
from patcher.shapes.examples import Shapes, subject_for
from patcher.sources.arguments import Call
from patcher.sources.hubs import with_prompt
from patcher.sources.options import Options
from patcher.sources.source import Source
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.tasks.generate.assets import save_tokenizer
from patcher.tasks.generate.calibrating import calibrated
from patcher.tasks.generate.linking import context_in, method_of, with_cache
from patcher.tasks.generate.log_mel import log_mel_of
from patcher.tasks.generate.settings import context_of
from patcher.tasks.generate.steps import DECODER, ENCODER
from patcher.tasks.generate.task import Generating, Retreat
from patcher.tasks.pipeline.entries import Entries, Entry
from patcher.tasks.pipeline.plan import Pipelines
from patcher.tasks.plan import Cases, Converted, Part, Plan
from patcher.verify.proof import Workspace

_FILES = {f"{x}{end}": f"_{x}.ncnn.{end}" for x in (ENCODER, LOG_MEL) for end in ("param", "bin")}


class Generate(Plan):
    """The towers are a pipeline, with a method for each kind of attachment."""

    further_files, has_side_files = _FILES | {"tokenizer": ".tokenizer.json"}, False

    def __init__(
        self, subject: Subject, options: Options, scratch: Path, retreat: Retreat | None = None
    ) -> None:
        if options.state:
            raise UsageError("task=generate finds the model's state itself; leave `state` out")
        super().__init__(subject, options, scratch)
        self._retreat, self._towers = retreat or Retreat(), None
        while (task := Generating(subject, self._retreat)).media.found:
            try:
                self._towers = self._pipeline_of(task)
                break
            except ExportError as error:
                self._retreat = self._retreat.without(task.media.found[-1].tower.kind, error)
        self._task = task
        path = scratch / "model.tokenizer.json"
        self._text, notes = save_tokenizer(task.model, path, task.media)
        self._log_mel, lacks = log_mel_of(task.model)
        self.report = Report(task.findings + notes + lacks)
        self.report += self._towers.report if self._towers else Report()
        self._assets = {"tokenizer": path} if path.exists() else {}

    def _pipeline_of(self, task: Generating) -> Pipelines:
        entries = [
            Entry(x.tower.kind, x.tower, [Call((), piece) for piece in x.pieces()], {})
            for x in task.media.found
        ]
        subject = Entries(entries, [], are_pieces=True)
        return Pipelines(subject, self.options, self.scratch, seeks_paths=False)

    @staticmethod
    def subject_of(source: Source, options: Options, shapes: Shapes, shapes2: Shapes) -> Subject:
        return subject_for(with_prompt(source), shapes, shapes2)

    def destinations(self, given: Destinations) -> Destinations:
        return {**given, **self._towers.destinations(given)} if self._towers else given

    def parts(self) -> list[Part]:
        further = self._towers.parts() if self._towers else []
        return self._task.parts() + further + ([self._log_mel.part()] if self._log_mel else [])

    def instead(self, error: ExportError, part: Part | None) -> Plan | None:
        """First with a plainer cache, and then without a kind of attachment."""
        task, name = self._task, part.name if part else None
        if name == DECODER and task.has_further_forms:
            retreat = replace(self._retreat, is_plain=True)
        elif task.media.found and name != ENCODER:
            retreat = self._retreat.without(task.media.found[-1].tower.kind, error)
        else:
            return None
        return Generate(self.subject, self.options, self.scratch, retreat)

    def link(self, graphs: Sequence[Graph]) -> Bundle:
        task, (decoder, *others) = self._task, graphs
        decoder = with_cache(replace(decoder, ports=task.decoder.with_roles(decoder.ports)))
        context = context_in(decoder.ports, task.context)
        limits = {"context": context, "context_is_cut": context != context_of(task.model.config)}
        graphs = written_with_tables_once([decoder, *others], self.scratch)
        encoder = graphs[1].ports if task.model.config.is_encoder_decoder else None
        towers = self._towers.link(graphs) if self._towers else Bundle(graphs, {})
        methods = {GENERATE: method_of(graphs[0].ports, encoder), **towers.methods}
        described = task.described | self._text | limits
        if log_mel := self._log_mel:
            methods[LOG_MEL] = graphs[-1].ports.as_method[FORWARD]
            described["sound"] = {"rate": log_mel.rate, "window": log_mel.window}
        return replace(
            towers,
            methods=methods,
            assets={**self._assets, **towers.assets},
            generation=described,
        )

    def cases(self, of_first_part: Callable[[], Cases]) -> Cases:
        step("Generating in PyTorch")
        texts = self._task.texts()
        return Cases([texts], report=Report(calls=max(len(x.expected[0]) for x in texts.trials)))

    def calibrated(
        self, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
    ) -> Calibrated:
        """Only the decoder and the encoder are quantised."""
        count = 1 + self._task.model.config.is_encoder_decoder
        found = calibrated(self._task, parts[:count], wanted, workspace)
        return replace(found, graphs=[*found.graphs, *[None] * (len(parts) - count)])
