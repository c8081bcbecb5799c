"""The task `generate`: a decoder in a loop, after an encoder if the model has one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from patcher.bundle.bundle import Bundle, Graph
from patcher.bundle.tying import written_with_tables_once
from patcher.errors import UsageError
from patcher.precision.quantize.goals import Calibrated
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.runtime.schedule import GENERATE
from patcher.shapes.examples import Shapes, subject_for
from patcher.sources.hubs import with_prompt
from patcher.sources.options import Options
from patcher.sources.source import Source
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.tasks.generate.assets import save_features, save_tokenizer
from patcher.tasks.generate.calibrating import calibrated
from patcher.tasks.generate.linking import context_in, method_of, with_cache
from patcher.tasks.generate.settings import context_of
from patcher.tasks.generate.task import Generating
from patcher.tasks.plan import Cases, Converted, Part, Plan
from patcher.verify.proof import Workspace

_ASSETS = {"tokenizer": ".tokenizer.json", "features": ".features.json"}
_ENCODER_FILES = {"encoderparam": "_encoder.ncnn.param", "encoderbin": "_encoder.ncnn.bin"}


class Generate(Plan):
    further_files, has_side_files = _ENCODER_FILES | _ASSETS, False

    def __init__(self, subject: Subject, options: Options, scratch: Path) -> None:
        if options.state:
            raise UsageError("task=generate finds the model's state itself; leave `state` out")
        super().__init__(subject, options, scratch)
        self._task = task = Generating(subject)
        paths = {key: scratch / f"model{suffix}" for key, suffix in _ASSETS.items()}
        self._text, notes = save_tokenizer(task.model, paths["tokenizer"])
        self.report = Report(task.findings + notes + save_features(task.model, paths["features"]))
        self._assets = {key: path for key, path in paths.items() if path.exists()}

    @staticmethod
    def subject_of(source: Source, options: Options, shapes: Shapes, shapes2: Shapes) -> Subject:
        return subject_for(with_prompt(source), shapes, shapes2)

    def parts(self) -> list[Part]:
        return self._task.parts()

    def link(self, graphs: Sequence[Graph]) -> Bundle:
        task, (decoder, *encoder) = self._task, graphs
        decoder = with_cache(replace(decoder, ports=task.with_roles(decoder.ports)))
        context = context_in(decoder.ports, task.context)
        limits = {"context": context, "context_is_cut": context != context_of(task.model.config)}
        graphs = written_with_tables_once([decoder, *encoder], self.scratch)
        method = method_of(*(graph.ports for graph in graphs))
        return Bundle(
            graphs, {GENERATE: method}, self._assets, task.described | self._text | limits
        )

    def cases(self, of_first_part: Callable[[], Cases]) -> Cases:
        step("Generating in PyTorch")
        texts = self._task.texts()
        return Cases([texts], report=Report(calls=max(len(x.expected[0]) for x in texts.trials)))

    def calibrated(
        self, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
    ) -> Calibrated:
        return calibrated(self._task, parts, wanted, workspace)
