"""Keeps the findings of a check for as long as all that they depend on stays the same."""

import hashlib
import os
import sqlite3
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import diskcache
import msgspec

from patcher.cli.dependencies import Reads, is_installed
from patcher.cli.job import Job
from patcher.report.summary import Report
from patcher.toolchain.files import cache_folder

_LARGEST_HASHED = 1 << 24  # a larger file is known by its size and its times
_UNUSABLE = OSError, sqlite3.Error, diskcache.Timeout, msgspec.DecodeError


@dataclass(frozen=True)
class _Entry:
    files: dict[str, str]  # each with its signature
    exist: dict[str, bool]
    variables: dict[str, str]
    report: Report


class CachedCheck:
    """A cache that cannot be read or written is no error: the check simply runs."""

    def __init__(self, job: Job) -> None:
        self._key = repr((job, Path.cwd(), sys.executable, sys.version, os.getenv("PYTHONPATH")))
        self._started, self._environment = time.time_ns(), dict(os.environ)

    def read(self) -> Report | None:
        with suppress(*_UNUSABLE), diskcache.Cache(cache_folder() / "checks") as cache:
            entry = msgspec.json.decode(cache.get(self._key, b""), type=_Entry, dec_hook=_as_path)
            if (
                entry.variables == self._values_of(entry.variables)
                and all(Path(path).exists() == then for path, then in entry.exist.items())
                and all(_signature(path) == then for path, then in entry.files.items())
            ):
                return entry.report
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
        entry = _Entry(files, exist, self._values_of(reads.variables), report)
        with (
            suppress(*_UNUSABLE, UnicodeError),
            diskcache.Cache(cache_folder() / "checks") as cache,
        ):
            cache[self._key] = msgspec.json.encode(entry, enc_hook=str)


def _as_path(kind: type, text: str) -> Path:
    return Path(text)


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
