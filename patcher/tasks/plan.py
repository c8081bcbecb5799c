"""What a task makes of a model: its parts, how they are linked, and the cases that prove them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from patcher.bundle.bundle import Bundle, Graph
from patcher.bundle.destinations import Destinations
from patcher.bundle.files import Files
from patcher.diagnose.explaining import Tracer, explained
from patcher.diagnose.locating import Route
from patcher.errors import ExportError
from patcher.interface.preparing import Prepared
from patcher.net.net import Net
from patcher.precision.choosing import Choice
from patcher.precision.quantize.goals import Calibrated
from patcher.report.summary import Report
from patcher.shapes.examples import Shapes, subject_for
from patcher.sources.options import Options
from patcher.sources.source import Source
from patcher.sources.spec import Quantization
from patcher.sources.subject import Subject
from patcher.verify.calls import run_of_calls
from patcher.verify.proof import Evidence, Workspace
from patcher.verify.test_set import TestSet


@dataclass(frozen=True)
class Part:
    """One function that becomes one ncnn graph."""

    name: str
    subject: Subject  # the function, with its examples and sizes
    state: Mapping[str, str] = field(default_factory=dict)  # each input with its next value
    takes_random_inputs: bool = True  # else only its examples are typical, and are its trials
    own_pass: Callable[[Net], Net] = lambda net: net  # that suits how it is called
    may_guess: bool = True  # at the bound of a size that follows values
    is_glue: bool = False  # it has no weights to speak of, and stays in fp32


@dataclass(frozen=True)
class Converted:
    """A part whose graph has matched it."""

    choice: Choice
    prepared: Prepared
    route: Route
    side_files: Mapping[Path, Path]  # by destination
    report: Report

    @property
    def graph(self) -> Graph:
        return self.choice.graph


@dataclass(frozen=True)
class Cases:
    """Calls of a bundle's method, with the model's answers."""

    sets: Sequence[TestSet]
    route: Route | None = None  # by which a failure can be traced to its layer
    report: Report = field(default_factory=Report)
    tracer: Tracer | None = None  # by which it can be traced otherwise

    def explain(self, evidence: Evidence, files: Files) -> Report:
        tracer = partial(explained, self.route) if self.route else self.tracer
        return tracer(evidence, files) if tracer else evidence.verdict.report

    @staticmethod
    def of(ready: Prepared, route: Route) -> "Cases":
        """Those of one graph."""
        run = run_of_calls(ready.subject, ready.tests, ready.fed_back)
        return Cases([ready.tests, run] if run else [ready.tests], route)


class Plan(ABC):
    """The model must stay borrowed while it is in use."""

    further_files: ClassVar[Mapping[str, str]] = {}  # the suffixes of further graphs and of assets
    movable_files: ClassVar[Sequence[str]] = "ncnnparam", "ncnnbin"  # whose paths the user may give
    has_side_files: ClassVar[bool] = True  # pnnx's scripts, the trace and ONNX
    adds_up_errors: ClassVar[bool] = False  # so that precision is chosen for the whole

    def __init__(self, subject: Subject, options: Options, scratch: Path) -> None:
        self.subject, self.options, self.scratch, self.report = subject, options, scratch, Report()

    @staticmethod
    def subject_of(source: Source, options: Options, shapes: Shapes, shapes2: Shapes) -> Subject:
        return subject_for(source, shapes, shapes2)

    def destinations(self, given: Destinations) -> Destinations:
        """With the files whose names only the plan tells."""
        return given

    def instead(self, error: ExportError, part: Part | None) -> "Plan | None":
        """Another plan, for when one of the parts has failed so."""
        return None

    def limits(self, graphs: Sequence[Graph]) -> Report:
        """The sizes that the user may give, unless the first graph's ports say them."""
        return Report()

    def as_module(self) -> nn.Module | None:
        """What `export` returns, unless that is the first part."""
        return None

    @abstractmethod
    def parts(self) -> list[Part]: ...

    @abstractmethod
    def link(self, graphs: Sequence[Graph]) -> Bundle: ...

    @abstractmethod
    def cases(self, of_first_part: Callable[[], Cases]) -> Cases: ...

    @abstractmethod
    def calibrated(
        self, parts: Sequence[Converted], wanted: Quantization, workspace: Workspace
    ) -> Calibrated: ...

    def described(self) -> dict[str, Any]:
        """Fields of the manifest that no run reads."""
        return {}
