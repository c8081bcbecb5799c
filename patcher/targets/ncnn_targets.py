"""The targets that run ncnn's own files."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.devices.emulator import SETUP_COMMAND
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
    def find_devices(self) -> list[Device]: ...

    @cached_property
    def devices(self) -> list[Device]:
        return [replace(device, target=self.name) for device in self.find_devices()]

    def absence(self) -> Report:
        message = f"{self.lack}, so nothing ran for {self.name}"
        finding = Finding("not-run", message, "warning", next=self.advice)
        return Report([finding], targets=[TargetResult(self.name, "not run", self.lack)])


class Arm(NcnnTarget):
    is_this_machine = IS_ARM
    lack, advice = "no ARM emulator is set up", f"run `{SETUP_COMMAND}` once"

    def find_devices(self) -> list[Device]:
        return arm_devices(self.here)


class Vulkan(NcnnTarget):
    lack = "there is no Vulkan device here"

    def find_devices(self) -> list[Device]:
        return vulkan_devices(self.here)
