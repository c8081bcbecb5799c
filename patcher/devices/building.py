"""Builds the runner for a kind of device from ncnn's source, once, and keeps it in the cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from patcher.bundle.cpp.folder import SOURCES
from patcher.errors import UsageError, install_advice
from patcher.report.progress import step
from patcher.toolchain.files import cache_folder

# By what `uname -m` says: the prefixes of its compilers, and Debian's package of one.
_LINUX = {
    "aarch64": (("aarch64-linux-gnu", "aarch64-conda-linux-gnu"), "g++-aarch64-linux-gnu"),
    "armv7l": (("arm-linux-gnueabihf",), "g++-arm-linux-gnueabihf"),
    "riscv64": (("riscv64-linux-gnu",), "g++-riscv64-linux-gnu"),
    "x86_64": (("x86_64-linux-gnu",), "g++-x86-64-linux-gnu"),
}
_LEFT_OUT = "BUILD_TOOLS", "BUILD_EXAMPLES", "BUILD_BENCHMARK", "C_API", "PIXEL"
_NEWER_THAN_THE_EMULATOR = "ARM82FP16FML", "ARM84BF16", "ARM84I8MM", "ARM86SVE"
_LOG_LINES = 15


@dataclass(frozen=True)
class System:
    """`machine` is Android's ABI, or else what `uname -m` says."""

    machine: str
    is_android: bool = False
    is_emulated: bool = False
    has_vulkan: bool = False

    @property
    def name(self) -> str:
        words = "android" if self.is_android else "linux", self.machine
        return "-".join([*words, *["emulated"] * self.is_emulated, *["vulkan"] * self.has_vulkan])

    @property
    def home(self) -> Path:
        return cache_folder() / "runners" / f"ncnn-{version('ncnn')}-{self.name}"


def tools_folder() -> Path:
    """Where `setup-arm` puts qemu, a cross compiler and CMake."""
    return cache_folder() / "arm" / "tools"


def find_tool(*names: str) -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(tools_folder() / "bin")])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def runner_for(system: System, has_text: bool = False) -> Path:
    """A change to our own sources builds only the runner again."""
    sources = sorted(x for x in SOURCES.rglob("*") if x.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    runner, ncnn = system.home / f"runner-{digest}{'-text' * has_text}", system.home / "ncnn"
    if runner.exists():
        return runner
    options = [*toolchain(system), "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_INSTALL_LIBDIR=lib"]
    with _building_in(system.home) as scratch:
        if not ncnn.exists():
            step(f"Building ncnn for {system.name}, which takes some minutes, once")
            switches = _LEFT_OUT + _NEWER_THAN_THE_EMULATOR * system.is_emulated
            own = [f"-DNCNN_{x}=OFF" for x in switches] + [
                f"-DNCNN_VULKAN={int(system.has_vulkan)}"
            ]
            own += [f"-DNCNN_VERSION={version('ncnn').rpartition('.')[2]}", "-DNCNN_SIMPLEOMP=ON"]
            _build(_ncnn_source(scratch), scratch / "b", options + own, scratch / "ncnn")
            (scratch / "ncnn").rename(ncnn)
        if not runner.exists():
            step(f"Building the runner for {system.name}")
            own = [f"-Dncnn_DIR={ncnn}/lib/cmake/ncnn", f"-DPATCHER_TEXT={int(has_text)}"]
            _build(SOURCES, scratch / "r", [*options, *own, "-DPATCHER_RUNNER=ON"])
            (scratch / "r" / "runner").rename(runner)
    return runner


@contextmanager
def _building_in(home: Path) -> Iterator[Path]:
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"), tempfile.TemporaryDirectory(dir=home) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise UsageError(f"the runner could not be built in {home}: {error.strerror}") from error


def toolchain(system: System) -> list[str]:
    if system.is_android:
        file = _ndk() / "build" / "cmake" / "android.toolchain.cmake"
        return [
            f"-DCMAKE_TOOLCHAIN_FILE={file}",
            f"-DANDROID_ABI={system.machine}",
            "-DANDROID_PLATFORM=24",
        ]
    if system.machine not in _LINUX:
        raise UsageError(f"there is no runner for {system.machine}, only for {', '.join(_LINUX)}")
    prefixes, package = _LINUX[system.machine]
    is_native = sys.platform == "linux" and platform.machine() == system.machine
    if not (compiler := find_tool(*(f"{x}-g++" for x in prefixes), *["g++"] * is_native)):
        other = ", or run `pnnx-patcher setup-arm`" * (system.machine == "aarch64")
        raise UsageError(
            f"there is no C++ compiler for {system.machine} here. Put {prefixes[0]}-g++ on the "
            f"PATH: on Debian and Ubuntu, run `sudo apt install {package}`{other}"
        )
    # Vulkan's driver is loaded while the program runs, which a static C library cannot do.
    linking = "-static-libstdc++ -static-libgcc" if system.has_vulkan else "-static"
    return [
        "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={system.machine}",
        f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_C_COMPILER={compiler[:-2]}cc",
        f"-DCMAKE_EXE_LINKER_FLAGS=-s {linking}",
    ]  # fmt: skip


def _ndk() -> Path:
    named = [os.environ.get(f"ANDROID_NDK{end}") for end in ("_HOME", "_ROOT", "")]
    kits = [os.environ.get("ANDROID_HOME"), os.environ.get("ANDROID_SDK_ROOT"), "~/Android/Sdk"]
    kits += ["~/Library/Android/sdk", "~/AppData/Local/Android/Sdk", "/usr/lib/android-sdk"]
    inside = (sorted(Path(kit).expanduser().glob("ndk/*"))[::-1] for kit in filter(None, kits))
    for folder in (*map(Path, filter(None, named)), *(x for each in inside for x in each)):
        if (folder / "build" / "cmake" / "android.toolchain.cmake").is_file():
            return folder
    raise UsageError(
        "there is no Android NDK here. Install it with `sdkmanager 'ndk;27.2.12479018'` or in "
        "Android Studio's SDK Manager, and set ANDROID_NDK_HOME to its folder"
    )


def _ncnn_source(scratch: Path) -> Path:
    """pip refuses this download: ncnn's setup.py takes its version from today's date."""
    if not find_spec("unearth"):
        raise UsageError(f"building for a device needs an extra: {install_advice('arm')}")
    wanted = "--no-binary", "--download", str(scratch), f"ncnn=={version('ncnn')}"
    _run("ncnn's source could not be downloaded", [sys.executable, "-m", "unearth", *wanted])
    with tarfile.open(next(scratch.glob("ncnn-*.tar.gz"))) as archive:
        archive.extractall(scratch / "source", filter="data")
    return next((scratch / "source").iterdir())


def _build(source: Path, folder: Path, options: Sequence[str], home: Path | None = None) -> None:
    if not (cmake := find_tool("cmake")):
        raise UsageError("building for a device needs CMake: pip install cmake ninja")
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={x}"] if (x := find_tool("ninja")) else []
    problem = f"{source.name} could not be built for the device"
    _run(problem, [cmake, "-S", str(source), "-B", str(folder), *generator, *options])
    _run(problem, [cmake, "--build", str(folder), "--parallel", str(os.cpu_count())])
    if home:
        _run(problem, [cmake, "--install", str(folder), "--prefix", str(home)])


def _run(problem: str, command: Sequence[str]) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        lines = done.stdout.decode(errors="replace").splitlines()[-_LOG_LINES:]
        raise UsageError("\n".join([f"{problem}:", *lines]))
