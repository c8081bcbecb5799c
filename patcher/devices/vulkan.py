"""ncnn's Vulkan back end, in each of its precisions. As a child process, it names the GPU."""

from dataclasses import replace
from pathlib import Path

import ncnn

from patcher.devices.device import Device
from patcher.toolchain.files import scratch_folder
from patcher.toolchain.process import run_in_ncnn, this_python

_STORAGE = "fp16_packed", "fp16_storage"
_MODES = {"fp32": (), "fp16 storage": _STORAGE, "fp16 arithmetic": (*_STORAGE, "fp16_arithmetic")}


def vulkan_devices(here: Device) -> list[Device]:
    """There are none if ncnn finds no GPU."""
    with scratch_folder() as folder:
        run_in_ncnn(__name__, [], folder, here.timeout, this_python())
        gpu = (folder / "gpu").read_text(encoding="utf-8")
    return [
        replace(here, name=f"Vulkan with {mode}", options=("vulkan_compute", *options), place=gpu)
        for mode, options in _MODES.items()
        if gpu
    ]


if __name__ == "__main__":
    found = ncnn.get_gpu_count() and ncnn.get_gpu_info(ncnn.get_default_gpu_index())
    Path("gpu").write_text(found.device_name() if found else "", encoding="utf-8")
