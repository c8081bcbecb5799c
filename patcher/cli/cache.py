"""Keeps the findings of a check for as long as all that they depend on stays the same."""

import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from patcher.cli.dependencies import Reads, is_installed
from patcher.cli.job import Job
from patcher.report.summary import Report
from patcher.toolchain.files import cache_folder

_LARGEST_HASHED = 1 << 24  # a larger file is known by its size and its times


class CachedCheck:
    """A cache that cannot be read or written is no error: the check simply runs."""

    def __init__(self, job: Job) -> None:
        key = repr((job, Path.cwd(), sys.executable, sys.version, os.getenv("PYTHONPATH")))
        self._path = cache_folder() / "checks" / hashlib.sha256(key.encode()).hexdigest()
        self._started, self._environment = time.time_ns(), dict(os.environ)

    def read(self) -> Report | None:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            entry = json.loads(self._path.read_bytes())
            if (
                entry["variables"] == self._values_of(entry["variables"])
                and all(Path(path).exists() == then for path, then in entry["exist"].items())
                and all(_signature(path) == then for path, then in entry["files"].items())
            ):
                return Report.of_check(entry["report"])
        return None

    def _values_of(self, names: Iterable[str]) -> dict[str, str]:
        """As they were at the start. Only hashes are kept, since a variable may hold a secret."""
        values = ((name, repr(self._environment.get(name))) for name in names)
        return {name: hashlib.sha256(value.encode()).hexdigest() for name, value in values}

    def write(self, report: Report, reads: Reads) -> None:
        files = {path: _signature(path) for path in reads.files}
        if any(_changed_since(path, self._started) for path in files):
            return  # the check may have seen it as it was before
        exist = {x: os.path.exists(x) for x in reads.looked_for if not is_installed(x)}  # noqa: PTH110
        entry = {"files": files, "exist": exist, "variables": self._values_of(reads.variables)}
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump({**entry, "report": asdict(report)}, file)
            Path(file.name).replace(self._path)


def _signature(name: str) -> str:
    """Content where that is cheap, because a checkout or a stash touches files and changes none."""
    try:
        path = Path(name)
        status = path.stat()
        if is_installed(name) or status.st_size > _LARGEST_HASHED:
            if not path.is_dir():
                return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif path.is_file():
            return hashlib.sha256(path.read_bytes()).hexdigest()
        entries = sorted(e.name for e in path.iterdir() if not e.name.startswith((".", "__pyc")))
        return hashlib.sha256(repr(entries).encode()).hexdigest()
    except OSError:
        return "missing"


def _changed_since(name: str, moment: int) -> bool:
    with suppress(OSError):
        return Path(name).is_file() and Path(name).stat().st_ctime_ns >= moment
    return False
