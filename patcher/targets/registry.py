"""The targets of one run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name

from patcher.devices.device import Device
from patcher.errors import Journal
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.targets.ncnn_targets import NcnnTarget
from patcher.targets.profiles import find_targets, target_names
from patcher.targets.target import ModelForms, Target


@dataclass(frozen=True)
class Targets:
    each: Sequence[Target]

    @staticmethod
    def of(options: Options, with_this_machine: bool = False) -> "Targets":
        """Those that were asked for, and perhaps any that this machine is itself."""
        asked = find_targets(options.target, options.limit)
        others = find_targets(name for name in target_names() if name not in options.target)
        profiles = *asked, *(x for x in others if x.runs_here and with_this_machine)
        classes = ((resolve_name(f"{__package__}.{x.checked_by}"), x) for x in profiles)
        made = (kind(x, options.tolerances, Device(options.timeout)) for kind, x in classes)
        return Targets([x for x in made if x.name in options.target or x.is_this_machine])

    @contextmanager
    def connected(self) -> Iterator["Targets"]:
        with ExitStack() as sessions:
            for target in self.each:
                target.connect(sessions)
            yield self

    @property
    def devices(self) -> list[Device]:
        return [device for target in self.each for device in target.devices]

    @property
    def has_vulkan(self) -> bool:
        return any(target.is_vulkan for target in self.each)

    def repeats(self, asked: int | None) -> int:
        return max((target.repeat for target in self.each), default=0) if asked is None else asked

    def absences(self) -> Report:
        absent = (x for x in self.each if isinstance(x, NcnnTarget) and not x.devices)
        return sum((target.absence() for target in absent), Report())

    def check_model(self, model: ModelForms) -> Report:
        """It raises if a check fails."""
        with Journal() as journal:
            for target in self.each:
                step(f"Checking for {target.name}")
                journal.add(target.check_model(model))
            journal.stop_at_errors()
        return journal.report
