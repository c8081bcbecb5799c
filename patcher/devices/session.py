"""A private folder on a device, which lasts as long as the connection, and what runs in it."""

import shlex
import signal
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from patcher.devices.links import Link
from patcher.errors import ExportError, UsageError
from patcher.report.findings import Finding

_MARK = "pnnx-patcher:"  # a login script may print other lines first
# However the connection ends, `cat` ends, and the folder goes.
_KEEPER = f"""umask 077
[ -d /data/local/tmp ] && TMPDIR=/data/local/tmp
folder=$(mktemp -d "${{TMPDIR:-/tmp}}/pnnx-patcher.XXXXXX") || exit
trap 'kill $(cat "$folder/pid" 2>/dev/null) 2>/dev/null; rm -rf "$folder"' EXIT
trap exit HUP INT TERM PIPE
echo; echo {_MARK}; echo "$folder"; uname -s; uname -m
echo $(getprop ro.product.cpu.abi 2>/dev/null)
echo $(getprop ro.product.model 2>/dev/null || tr -d '\\0' 2>/dev/null </proc/device-tree/model)
cat >/dev/null"""
_RUN = """cd {folder} && rm -rf out {stale} && mkdir out && tar xf - || exit
{launcher} ./{runner} >&2 & echo $! >pid; wait $!; status=$?; rm pid
echo; echo {mark} $status; tar cf - out"""
_MOST_BYTES = 1 << 30  # on the device, before files that are no longer used are removed
_SECONDS_TO_START, _SECONDS_TO_END = 180, 15


class Session:
    """`folder`, `machine`, `abi` and `model` are what the device says of itself."""

    def __init__(self, link: Link) -> None:
        self.link, self._sent = link, dict[str, int]()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._keeper = subprocess.Popen(
            link.command(_KEEPER),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        try:
            self.folder, system, self.machine, self.abi, self.model = self._greeting()
            if system != "Linux":
                raise UsageError(
                    f"{link.name} runs {system}, and the runner needs Linux or Android"
                )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._keeper.communicate(timeout=_SECONDS_TO_END)
        self._keeper.kill()
        self._keeper.wait()
        self._errors.close()

    def run(self, runner: str, files: Mapping[str, Path], results: Path, timeout: float) -> None:
        """`files` are by their names there, and a name is sent once, except for `job`.

        What the runner writes to `out` comes to the folder `results`.
        """
        is_full = sum(self._sent.values()) > _MOST_BYTES
        stale = [name for name in self._sent if is_full and name not in files]
        self._sent = {name: size for name, size in self._sent.items() if name not in stale}
        new = {name: path for name, path in files.items() if name not in self._sent}
        script = _RUN.format(
            folder=shlex.quote(self.folder),
            stale=shlex.join(stale),
            launcher=shlex.join(self.link.launcher) or "$PNNX_PATCHER_LAUNCHER",
            runner=shlex.quote(runner),
            mark=_MARK,
        )
        with (
            tempfile.TemporaryFile(dir=results) as sent,
            tempfile.TemporaryFile(dir=results) as received,
        ):
            _pack(new, sent)
            try:
                done = subprocess.run(
                    self.link.command(script), stdin=sent, stdout=received, stderr=subprocess.PIPE,
                    timeout=timeout, check=False,
                )  # fmt: skip
            except subprocess.TimeoutExpired as error:
                message = f"ncnn on {self.link.name} did not finish in {timeout:g} seconds"
                raise ExportError(
                    [Finding("ncnn-timeout", message, next="raise `timeout`")]
                ) from error
            log = done.stderr.decode(errors="replace")
            status = None if done.returncode else _unpack(received, results)
        if status is None or "No space left" in log or status in (126, 127):
            raise self._trouble(log)
        self._sent |= {name: path.stat().st_size for name, path in new.items() if name != "job"}
        if status:
            raise ExportError([self._crash(status, log)])

    def _greeting(self) -> list[str]:
        assert self._keeper.stdout
        lines = (line.decode(errors="replace").rstrip("\r\n") for line in self._keeper.stdout)
        (alarm := threading.Timer(_SECONDS_TO_START, self._keeper.kill)).start()
        try:
            if _MARK in lines:
                return [next(lines, "") for _ in range(5)]
        finally:
            alarm.cancel()
        self._keeper.wait()
        self._errors.seek(0)
        raise self._trouble(self._errors.read().decode(errors="replace"), "cannot use")

    def _trouble(self, log: str, what: str = "lost the connection to") -> UsageError:
        cause = " ".join(log.strip().splitlines()[-2:]) or "it gave no reason"
        if "No space left" in log or "quota exceeded" in log:
            return UsageError(
                f"the disk of {self.link.name} is full; free some, or set TMPDIR there"
            )
        is_connected = what != "cannot use" and self._keeper.poll() is None
        if is_connected and any(
            x in log for x in ("Permission denied", "not found", "format error")
        ):
            return UsageError(f"the runner does not start on {self.link.name}: {cause}")
        return UsageError(f"{what} {self.link.name}: {cause}")

    def _crash(self, status: int, log: str) -> Finding:
        where = f"ncnn on {self.link.name}"
        if status - 128 in set(signal.Signals):
            ending = f"{where} was ended by {signal.Signals(status - 128).name}"
            return Finding("ncnn-crashed", ending, log=log)
        why = "".join(log.strip().splitlines()[-1:])
        return Finding("ncnn-crashed", f"{where} exited with {status}", why=why, log=log)


def _pack(files: Mapping[str, Path], archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as packing:
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = path.stat().st_size, 0o700, 1
            with path.open("rb") as file:
                packing.addfile(entry, file)
    archive.seek(0)


def _unpack(received: IO[bytes], results: Path) -> int | None:
    """The runner's status, or None if the answer is not whole."""
    received.seek(0)
    status = next((line.split()[1:] for line in received if line.startswith(_MARK.encode())), None)
    try:
        with tarfile.open(fileobj=received, mode="r|") as archive:
            archive.extractall(results, filter="data")
    except tarfile.TarError:
        return None
    return int(status[0]) if status else None
