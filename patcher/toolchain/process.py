"""Runs pnnx and ncnn as child processes: both crash, hang or eat memory on ordinary models."""

import ctypes
import errno
import faulthandler
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from patcher.errors import ExportError, UsageError
from patcher.report.findings import Finding
from patcher.sources.memory import LESS_MEMORY, NO_MEMORY

_PR_SET_PDEATHSIG = 1
_SHARE_OF_MEMORY = 0.9
# Idle threads spin by default, which on a busy machine starves the ones that have work.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# pnnx copies the weights in pass after pass. By default glibc hands each copy back to the kernel,
# and page faults then take half of the time.
_KEEP_FREED_MEMORY = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
    f":glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={1 << 30}"
}


@contextmanager
def started(
    name: str,
    command: Sequence[str],
    folder: Path,
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the tool and returns its log. The tool ends with the block.

    A crash or a hang raises an `ExportError` that holds the log.
    """
    log_path = folder / f"{name}.log"
    with log_path.open("wb") as log_file:
        try:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env={**_KEEP_FREED_MEMORY, **os.environ, **_QUIET_THREADS, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                preexec_fn=_limits(),
            )
        except OSError as error:
            raise UsageError(f"{name} could not be started: {error}") from error
    try:
        yield partial(_wait_for, name, child, log_path, timeout)
    finally:  # after an interrupt too
        child.kill()
        child.wait()


@dataclass(frozen=True)
class Python:
    """An interpreter that can import this package."""

    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]


def this_python() -> Python:
    """It finds its imports where this process does."""
    search_path = os.pathsep.join(os.fspath(Path(entry).resolve()) for entry in sys.path)
    return Python((sys.executable,), (("PYTHONPATH", search_path),))


def run_module(
    name: str, module: str, arguments: list[str], folder: Path, timeout: float, python: Python
) -> None:
    command = [*python.command, "-m", module, *arguments]
    with started(name, command, folder, timeout, dict(python.environment)) as wait:
        wait()


def survives(work: Callable[[], object], timeout: float = 600) -> bool:
    """Whether a copy of this process lives through `work`. Only Linux can fork safely to see."""
    if sys.platform != "linux":
        return True
    with warnings.catch_warnings(action="ignore"):  # of threads, which the copy does not use
        child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            if limit := _limits():
                limit()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(timeout))
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _wait_for(name: str, child: "subprocess.Popen[bytes]", log_path: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.005)  # `Popen.wait` looks only every 50 ms
    status, log = child.returncode, log_path.read_text(errors="replace")
    if status is None:
        message = f"{name} did not finish in {timeout:g} seconds"
        raise ExportError([Finding(f"{name}-timeout", message, next="raise `timeout`", log=log)])
    if status and -status == getattr(signal, "SIGXFSZ", None):
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if status:
        ending = f"was ended by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
        finding = Finding(f"{name}-crashed", f"{name} {ending}", log=log)
        if NO_MEMORY.search(log) or -status == getattr(signal, "SIGKILL", None):
            finding = replace(finding, why="it seems to have run out of memory", next=LESS_MEMORY)
        elif status > 0:
            finding = replace(finding, why="".join(log.strip().splitlines()[-1:]))
        raise ExportError([finding])
    return log


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _limits() -> Callable[[], None] | None:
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
