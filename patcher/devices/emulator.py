"""qemu and a cross compiler in the user's cache, with which the runner runs as on an ARM CPU."""

import asyncio
import shutil
from importlib.util import find_spec
from pathlib import Path

from patcher.devices.building import System, runner_for, tools_folder
from patcher.errors import UsageError, install_advice, summarize
from patcher.report.progress import step
from patcher.toolchain.systems import CAN_EMULATE_ARM

SETUP_COMMAND = "pnnx-patcher setup-arm"
CPU = "cortex-a76"  # the most common kind of phone core with fp16 arithmetic
EMULATED = System("aarch64", is_emulated=True)

_PACKAGES = ["qemu-execve-aarch64", "gxx_impl_linux-aarch64=14", "sysroot_linux-aarch64=2.28"]
_PACKAGES += ["cmake<4", "ninja"]
_GLIBC = "2.28"


def emulator(cpu: str = CPU) -> tuple[str, ...] | None:
    """The command before a program. None unless it is set up for the installed version of ncnn."""
    is_ready = _qemu().exists() and (EMULATED.home / "ncnn").exists()
    return (str(_qemu()), "-cpu", cpu) if is_ready else None


def set_up() -> Path:
    if not CAN_EMULATE_ARM:
        raise UsageError("the emulator runs on x86-64 Linux, WSL included; an ARM host needs none")
    if not find_spec("rattler"):
        raise UsageError(f"the emulator needs an extra: {install_advice('arm')}")
    if not (is_whole := tools_folder() / "is_whole").exists():
        step("Installing qemu and an aarch64 compiler from conda-forge")
        try:
            asyncio.run(_from_conda_forge(downloads := tools_folder().with_name("downloads")))
            shutil.rmtree(downloads)
            is_whole.touch()
        except Exception as error:
            raise UsageError(f"the emulator could not be set up: {summarize(error)}") from error
    return runner_for(EMULATED).parent


def _qemu() -> Path:
    return tools_folder() / "bin" / "qemu-execve-aarch64"


async def _from_conda_forge(cache: Path) -> None:
    import rattler

    virtual = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(number), rattler.BuildString("0")
        )
        for name, number in (("__glibc", _GLIBC), ("__linux", "5.10"), ("__unix", "0"))
    ]
    records = await rattler.solve(
        ["conda-forge"],
        _PACKAGES,
        rattler.Gateway(cache / "index"),
        ["linux-64", "noarch"],
        virtual_packages=virtual,
    )
    await rattler.install(records, tools_folder(), cache / "packages", show_progress=False)
