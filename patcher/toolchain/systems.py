"""All that differs between Linux, macOS and Windows."""

import ctypes
import os
import platform
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive it
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
CAN_EMULATE_ARM = (sys.platform, platform.machine()) == ("linux", "x86_64")

# By default these end Python without running any `finally` block.
ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
FILE_TOO_LARGE, KILLED = (getattr(signal, name, None) for name in ("SIGXFSZ", "SIGKILL"))

_PR_SET_PDEATHSIG = 1
_SHARE_OF_MEMORY = 0.9


def child_limits() -> Callable[[], None] | None:
    """On Linux: a bound on memory, no core file, and no life after the parent's."""
    if sys.platform != "linux":
        return None
    import resource

    prctl = ctypes.CDLL(None).prctl
    memory = int(_SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    present, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = memory if present == resource.RLIM_INFINITY else min(memory, present)

    def apply() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    return apply


def peak_memory() -> int:
    """In bytes, of this process. It is 0 on Windows."""
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # there `ru_maxrss` starts at the parent's
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reserve(file: BinaryIO, size: int) -> None:
    file.truncate(size)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)


def relative(path: Path, neighbour: Path) -> str:
    """How a file beside `neighbour` names `path`. Windows has no way from one drive to another."""
    try:
        return Path(os.path.relpath(path, neighbour.parent)).as_posix()
    except ValueError:
        return path.absolute().as_posix()
