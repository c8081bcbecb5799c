"""A board over ssh or a phone over adb, with ncnn's default options there."""

from contextlib import ExitStack, closing

from patcher.devices.building import System, runner_for
from patcher.devices.device import Device
from patcher.devices.links import link_to
from patcher.devices.runner import RunnerDevice
from patcher.devices.session import Session
from patcher.report.progress import step
from patcher.toolchain.files import scratch_folder

VULKAN = "+vulkan"  # after an address, it asks for the device's GPU too


def remote_devices(address: str, here: Device, sessions: ExitStack) -> list[Device]:
    step(f"Connecting to {address}")
    link = link_to(address.removesuffix(VULKAN), sessions.enter_context(scratch_folder()))
    session = sessions.enter_context(closing(Session(link)))
    machine = session.abi or session.machine
    place = f"{link.name} ({', '.join(filter(None, (session.model, machine)))})"
    devices: list[Device] = []
    for name in ("its CPU", "its GPU")[: 1 + address.endswith(VULKAN)]:
        runner_for(system := System(machine, bool(session.abi), has_vulkan=name == "its GPU"))
        devices.append(
            RunnerDevice(
                here.timeout, name, None, None, place=place, session=session, system=system
            )
        )
    return devices
