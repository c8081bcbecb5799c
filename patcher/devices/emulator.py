"""An aarch64 Python with ncnn, in the user's cache, that qemu runs on another CPU."""

import asyncio
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from patcher.errors import ExportError, UsageError, install_advice, summarize
from patcher.report.progress import step
from patcher.toolchain.files import cache_folder
from patcher.toolchain.process import Python, run_module, this_python
from patcher.toolchain.systems import CAN_EMULATE_ARM

SETUP_COMMAND = "pnnx-patcher setup-arm"
CPU = "cortex-a76"  # the most common kind of phone core with fp16 arithmetic

_PYTHON = "3.12"
_PACKAGES = {  # from conda-forge, by folder
    "qemu": ("linux-64", ["qemu-execve-aarch64"]),
    "guest": ("linux-aarch64", [f"python={_PYTHON}", "sysroot_linux-aarch64=2.28", "libstdcxx"]),
}
_GLIBC = "2.28"
_SECONDS_TO_INSTALL = 600


def emulated_python() -> Python | None:
    """None unless it is set up for the installed version of ncnn."""
    return _python_in(_home()) if _home().is_dir() else None


def set_up() -> Path:
    """Makes the folder whole or not at all."""
    if not CAN_EMULATE_ARM:
        raise UsageError("the emulator runs on x86-64 Linux, WSL included; an ARM host needs none")
    if not (find_spec("rattler") and find_spec("pip")):
        raise UsageError(f"the emulator needs an extra: {install_advice('arm')}")
    if (home := _home()).is_dir():
        return home
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            _install(Path(scratch) / "new")
            (Path(scratch) / "new").rename(home)
    except ExportError as error:
        raise UsageError(f"the emulator could not be set up:\n{error}") from error
    except Exception as error:
        raise UsageError(f"the emulator could not be set up: {summarize(error)}") from error
    return home


def _home() -> Path:
    return cache_folder() / "arm" / f"ncnn-{version('ncnn')}"


def _python_in(home: Path) -> Python:
    guest = home / "guest"
    command = (
        *(home / "qemu" / "bin" / "qemu-execve-aarch64", "-cpu", CPU),
        *("-L", guest / "aarch64-conda-linux-gnu" / "sysroot"),
        *(guest / "bin" / f"python{_PYTHON}", "-s"),
    )
    environment = {
        "PYTHONHOME": str(guest),
        "PYTHONPATH": f"{home / 'site'}:{Path(__file__).parents[2]}",
        "PYTHONDONTWRITEBYTECODE": "",  # compiling numpy anew takes most of a short run
        "PYTHONPYCACHEPREFIX": str(home / "bytecode"),
        "QEMU_SET_ENV": f"LD_LIBRARY_PATH={guest / 'lib'}",
    }
    return Python(tuple(map(str, command)), tuple(environment.items()))


def _install(home: Path) -> None:
    step("Installing qemu and an aarch64 Python from conda-forge")
    downloads = home.parent / "downloads"
    for folder, (system, packages) in _PACKAGES.items():
        asyncio.run(_from_conda_forge(packages, system, home / folder, downloads))

    step("Installing ncnn and numpy for aarch64")
    arguments = [
        *("install", "--target", "site", "--no-deps", "--no-compile", "--only-binary", ":all:"),
        *("--python-version", _PYTHON, "--platform", "manylinux2014_aarch64"),
        *("--platform", "manylinux_2_28_aarch64", f"ncnn=={version('ncnn')}", "numpy"),
    ]
    run_module("pip", "pip", arguments, home, _SECONDS_TO_INSTALL, this_python())
    step("Trying it")
    run_module("ncnn", "patcher.runtime.loader", [], home, _SECONDS_TO_INSTALL, _python_in(home))


async def _from_conda_forge(packages: list[str], system: str, folder: Path, cache: Path) -> None:
    import rattler

    virtual = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(number), rattler.BuildString("0")
        )
        for name, number in (("__glibc", _GLIBC), ("__linux", "5.10"), ("__unix", "0"))
    ]
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        rattler.Gateway(cache / "index"),
        [system, "noarch"],  # type: ignore[list-item]
        virtual_packages=virtual,
    )
    await rattler.install(records, folder, cache / "packages", show_progress=False)
