"""Runs pnnx and ncnn as child processes: both crash, hang or eat memory on ordinary models."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from patcher.errors import ExportError, UsageError
from patcher.report.findings import Finding

_PR_SET_PDEATHSIG = 1
_SHARE_OF_MEMORY = 0.9
# Idle threads spin by default, which on a busy machine starves the ones that have work.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


def run_tool(
    name: str,
    command: Sequence[str],
    folder: Path,
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Returns the tool's log. A crash or a hang raises an `ExportError` that holds it."""
    log_path = folder / f"{name}.log"
    with log_path.open("wb") as log_file:
        try:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                preexec_fn=_limits(),
            )
        except OSError as error:
            raise UsageError(f"{name} could not be started: {error}") from error
    try:
        status: int | None = child.wait(timeout)
    except subprocess.TimeoutExpired:
        status = None
    finally:  # after an interrupt too
        child.kill()
        child.wait()
    log = log_path.read_text(errors="replace")
    if status is None:
        message = f"{name} did not finish in {timeout:g} seconds"
        raise ExportError([Finding(f"{name}-timeout", message, next="raise `timeout`", log=log)])
    if status:
        ending = f"was ended by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
        raise ExportError([Finding(f"{name}-crashed", f"{name} {ending}", log=log)])
    return log


def run_module(name: str, module: str, arguments: list[str], folder: Path, timeout: float) -> None:
    """Runs one of this package's modules, which finds its imports where this process does."""
    search_path = os.pathsep.join(os.fspath(Path(entry).resolve()) for entry in sys.path)
    command = [sys.executable, "-m", module, *arguments]
    run_tool(name, command, folder, timeout, {"PYTHONPATH": search_path, **_QUIET_THREADS})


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
