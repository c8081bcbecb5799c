"""The targets that run ncnn's own files."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar

from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.devices.emulator import SETUP_COMMAND
from patcher.devices.remote import VULKAN, remote_devices
from patcher.devices.vulkan import vulkan_devices
from patcher.report.findings import Finding
from patcher.report.summary import Report, TargetResult
from patcher.targets.target import Target
from patcher.toolchain.systems import IS_ARM


class NcnnTarget(Target, ABC):
    takes_ncnn_files = True
    lack: ClassVar[str] = "there is no such device here"
    advice: ClassVar[str] = ""

    @abstractmethod
    def find_devices(self, sessions: ExitStack) -> list[Device]: ...

    def connect(self, sessions: ExitStack) -> None:
        self.devices = [replace(device, target=self.name) for device in self.find_devices(sessions)]

    def absence(self) -> Report:
        message = f"{self.lack}, so nothing ran for {self.name}"
        finding = Finding("not-run", message, "warning", next=self.advice)
        return Report([finding], targets=[TargetResult(self.name, "not run", self.lack)])


class Arm(NcnnTarget):
    is_this_machine = IS_ARM
    lack, advice = "no ARM emulator is set up", f"run `{SETUP_COMMAND}` once"

    def find_devices(self, sessions: ExitStack) -> list[Device]:
        return arm_devices(self.here, sessions)


class Remote(NcnnTarget):
    @property
    def is_vulkan(self) -> bool:
        return self.name.endswith(VULKAN)

    def find_devices(self, sessions: ExitStack) -> list[Device]:
        return remote_devices(self.name, self.here, sessions)


class Vulkan(NcnnTarget):
    lack, is_vulkan = "there is no Vulkan device here", True

    def find_devices(self, sessions: ExitStack) -> list[Device]:
        return vulkan_devices(self.here)
