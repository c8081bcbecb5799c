"""Runs the files in aarch64 ncnn with its default options: on this machine, or in an emulator."""

from patcher.targets.ncnn_device import Device, NcnnDevice, NoDevice
from patcher.toolchain import emulator
from patcher.toolchain.ncnn_runner import Backend
from patcher.toolchain.systems import IS_ARM

_EMULATED_TRIALS = 2  # emulation is several hundred times slower


class Arm(NcnnDevice):
    def is_this_machine(self) -> bool:
        return IS_ARM

    def find_device(self) -> Device | NoDevice:
        if self.is_this_machine():
            return Device("this machine's ARM CPU", [Backend("ARM", options=None)])
        if python := emulator.emulated_python():
            name = f"an emulated {emulator.CPU}, on {_EMULATED_TRIALS} sets of inputs"
            return Device(name, [Backend("emulated ARM", None, None, python)], _EMULATED_TRIALS)
        return NoDevice("no ARM emulator is set up", f"run `{emulator.SETUP_COMMAND}` once")
