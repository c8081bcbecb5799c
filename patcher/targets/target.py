"""What the pipeline asks of every target."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from patcher.devices.device import Device
from patcher.errors import UsageError
from patcher.graph.ir import Program
from patcher.report.summary import Report
from patcher.sources.spec import Profile, Tolerances
from patcher.sources.subject import Subject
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
    """A kind of device. It overrides the stages that concern it."""

    takes_ncnn_files: ClassVar[bool] = False
    is_this_machine: ClassVar[bool] = False  # if so, every export is checked for it, asked or not

    def __init__(self, profile: Profile, tolerances: Tolerances, here: Device) -> None:
        self.name, self.limits, self.repeat = profile.name, profile.limits, profile.repeat
        self.tolerances, self.here = tolerances, here
        self.devices: Sequence[Device] = ()  # the precision is chosen for these, and proved on them

    @property
    def is_vulkan(self) -> bool:
        """If so, the files get forms that stay on a GPU, whether or not there is one here."""
        return False

    def connect(self, sessions: ExitStack) -> None:
        """Finds the devices, which can be used until `sessions` is closed."""

    def check_model(self, model: ModelForms) -> Report:
        """Needs no ncnn files."""
        return Report()

    def check_rewritten(self, model: "ir.Model", added: Sequence["ir.Node"]) -> Report:
        """For the `onnx` command."""
        raise UsageError(f"`onnx` takes the pulsar2 targets; use `check` for {self.name}")
