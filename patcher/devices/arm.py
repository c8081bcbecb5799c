"""aarch64 ncnn with its default options: on this machine, or in an emulator."""

from dataclasses import replace

from patcher.devices import emulator
from patcher.devices.device import Device
from patcher.toolchain.systems import IS_ARM

_EMULATED_CASES = 2  # emulation is several hundred times slower


def arm_devices(here: Device) -> list[Device]:
    """There are none on another CPU, unless the emulator is set up."""
    here = replace(here, options=None)
    if IS_ARM:
        return [replace(here, name="ARM", place="this machine's ARM CPU")]
    if not (python := emulator.emulated_python()):
        return []
    place = f"an emulated {emulator.CPU}, on {_EMULATED_CASES} sets of inputs"
    return [
        replace(here, name="emulated ARM", python=python, place=place, most_cases=_EMULATED_CASES)
    ]
