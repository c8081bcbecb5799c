"""aarch64 ncnn with its default options: on this machine, or in an emulator."""

from contextlib import ExitStack, closing
from dataclasses import replace

from patcher.devices import emulator
from patcher.devices.device import Device
from patcher.devices.links import Link
from patcher.devices.runner import RunnerDevice
from patcher.devices.session import Session
from patcher.toolchain.systems import IS_ARM

_EMULATED_CASES = 2  # emulation is several hundred times slower


def arm_devices(here: Device, sessions: ExitStack, cpu: str = emulator.CPU) -> list[Device]:
    """There are none on another CPU, unless the emulator is set up."""
    if IS_ARM:
        return [replace(here, options=None, name="ARM", place="this machine's ARM CPU")]
    if not (qemu := emulator.emulator(cpu)):
        return []
    session = sessions.enter_context(closing(Session(Link("emulated ARM", launcher=qemu))))
    return [
        RunnerDevice(
            here.timeout, session.link.name, here.threads, None, session=session,
            place=f"an emulated {cpu}, on {_EMULATED_CASES} sets of inputs",
            most_cases=_EMULATED_CASES, system=emulator.EMULATED,
        )
    ]  # fmt: skip
