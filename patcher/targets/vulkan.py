"""Runs the files on ncnn's Vulkan back end, in each of its precisions."""

from patcher.targets.ncnn_device import Device, NcnnDevice, NoDevice
from patcher.toolchain.files import scratch_folder
from patcher.toolchain.ncnn_runner import Backend, vulkan_device

_FP32 = ("vulkan_compute",)
_STORAGE = (*_FP32, "fp16_packed", "fp16_storage")
MODES = (
    Backend("Vulkan with fp32", None, _FP32),
    Backend("Vulkan with fp16 storage", None, _STORAGE),
    Backend("Vulkan with fp16 arithmetic", None, (*_STORAGE, "fp16_arithmetic")),
)


class Vulkan(NcnnDevice):
    def find_device(self) -> Device | NoDevice:
        with scratch_folder(0) as folder:
            name = vulkan_device(folder, self.spec.timeout)
        return Device(name, MODES) if name else NoDevice("there is no Vulkan device here")
