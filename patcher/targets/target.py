"""What the pipeline asks of every target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from patcher.errors import UsageError
from patcher.graph.ir import Program
from patcher.report.findings import Origin
from patcher.report.summary import Report
from patcher.sources.spec import ExportSpec, Profile
from patcher.sources.subject import Subject
from patcher.verify.runs import Requirement, Runs
from patcher.verify.test_set import TestSet

if TYPE_CHECKING:  # ONNX takes seconds to import
    import onnx_ir as ir

    from patcher.onnx.whole_model import OnnxFile


@dataclass(frozen=True)
class ModelForms:
    """The model in each form that a target may look at. Each is made when it is first asked for."""

    subject: Subject
    program: Callable[[], Program]
    tests: Callable[[], TestSet]
    onnx: Callable[[], "OnnxFile"]


class Target:
    """A kind of device. It overrides the stages that concern it, and adds to the report."""

    takes_ncnn_files: ClassVar[bool] = False

    def __init__(self, profile: Profile, spec: ExportSpec) -> None:
        self.name, self.limits, self.spec = profile.name, profile.limits, spec

    def is_this_machine(self) -> bool:
        """If so, every export is checked for it, asked or not."""
        return False

    def check_model(self, model: ModelForms, report: Report) -> None:
        """Needs no ncnn files."""

    def requirements(self, tests: TestSet) -> Sequence[Requirement]:
        """The precision is chosen so that the files meet these."""
        return ()

    def check_files(
        self, runs: Runs, tests: TestSet, origin_of: Callable[[str], Origin], report: Report
    ) -> None:
        """Part of the proof."""

    def check_rewritten(
        self, model: "ir.Model", added: Sequence["ir.Node"], report: Report
    ) -> None:
        """For the `onnx` command."""
        raise UsageError(f"`onnx` takes the pulsar2 targets; use `check` for {self.name}")


def make_target(profile: Profile, spec: ExportSpec) -> Target:
    return resolve_name(f"{__package__}.{profile.checked_by}")(profile, spec)
