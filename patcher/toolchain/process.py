"""Runs pnnx and ncnn as child processes: both crash, hang or eat memory on ordinary models."""

import errno
import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from patcher.errors import ExportError, UsageError
from patcher.report.findings import Finding
from patcher.sources.memory import LESS_MEMORY, NO_MEMORY
from patcher.toolchain.systems import CAN_FORK, FILE_TOO_LARGE, KILLED, child_limits

# Idle threads spin by default, which on a busy machine starves the ones that have work.
_QUIET_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# pnnx copies the weights in pass after pass. By default glibc hands each copy back to the kernel,
# and page faults then take half of the time.
_KEEP_FREED_MEMORY = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
    f":glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={1 << 30}"
}
_POLL_EVERY = 0.005  # seconds; `Popen.wait` looks only every 50 ms
_READ_AT_START = ("GLIBC_", "GOMP_", "KMP_", "LD_", "OMP_", "PYTHON")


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
                env=_environment(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                preexec_fn=child_limits(),
            )
        except OSError as error:
            raise UsageError(f"{name} could not be started: {error}") from error
    try:
        yield partial(_wait_for, name, child.poll, log_path, timeout)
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


def warm_up_ncnn() -> None:
    """Returns at once. The first run then need not wait for Python to start."""
    if CAN_FORK:
        python = this_python()
        _SERVERS.started(python.command, _environment(dict(python.environment)))


def run_in_ncnn(
    module: str, arguments: list[str], folder: Path, timeout: float, python: Python
) -> None:
    """As `run_module`. An export runs many nets, and starting Python takes longer than most."""
    if not CAN_FORK:
        run_module("ncnn", module, arguments, folder, timeout, python)
        return
    environment, log = _environment(dict(python.environment)), folder.absolute() / "ncnn.log"
    server = _SERVERS.started(python.command, environment)
    assert server.stdin and server.stdout
    answers = server.stdout

    def poll() -> int | None:
        if not select.select([answers], [], [], 0)[0]:
            return None
        return int(answers.readline() or server.wait())

    try:
        log.touch()
        print(json.dumps([module, arguments, str(log), environment]), file=server.stdin, flush=True)
        _wait_for("ncnn", poll, log, timeout)
    except BaseException:  # the run may be going on, and ends with its server
        _SERVERS.stop(python.command)
        raise


class _Servers(threading.local):
    """One for each interpreter. Each ends with the thread that started it."""

    def __init__(self) -> None:
        self._running: dict[object, tuple[dict[str, str], subprocess.Popen[str]]] = {}

    def started(
        self, command: tuple[str, ...], environment: dict[str, str]
    ) -> "subprocess.Popen[str]":
        key = os.getpid(), command
        fixed = {name: x for name, x in environment.items() if name.startswith(_READ_AT_START)}
        if key in self._running:
            if (known := self._running[key])[0] == fixed and known[1].poll() is None:
                return known[1]
            self.stop(command)
        server = subprocess.Popen(
            [*command, "-m", "patcher.toolchain.fork_server"],
            cwd=Path(sys.executable).anchor,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # an interrupt is for this process to handle
            preexec_fn=child_limits(),
        )
        self._running[key] = fixed, server
        return server

    def stop(self, command: tuple[str, ...]) -> None:
        with suppress(BrokenPipeError), self._running.pop((os.getpid(), command))[1] as server:
            server.kill()


_SERVERS = _Servers()


def survives(work: Callable[[], object], timeout: float = 600) -> bool:
    """Whether a copy of this process lives through `work`. It takes a fork to see."""
    if not CAN_FORK:
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, which the copy does not use
        child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            if limit := child_limits():
                limit()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(timeout))
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _environment(own: Mapping[str, str]) -> dict[str, str]:
    return {**_KEEP_FREED_MEMORY, **os.environ, **_QUIET_THREADS, **own}


def _wait_for(name: str, poll: Callable[[], int | None], log_path: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while (status := poll()) is None and time.monotonic() < deadline:
        time.sleep(_POLL_EVERY)
    log = log_path.read_text("utf-8", errors="replace")
    if status is None:
        message = f"{name} did not finish in {timeout:g} seconds"
        raise ExportError([Finding(f"{name}-timeout", message, next="raise `timeout`", log=log)])
    if status and -status == FILE_TOO_LARGE:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if status:
        ending = f"was ended by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
        finding = Finding(f"{name}-crashed", f"{name} {ending}", log=log)
        if NO_MEMORY.search(log) or -status == KILLED:
            finding = replace(finding, why="it seems to have run out of memory", next=LESS_MEMORY)
        elif status > 0:
            finding = replace(finding, why="".join(log.strip().splitlines()[-1:]))
        raise ExportError([finding])
    return log


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
