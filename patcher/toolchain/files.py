"""Scratch space, and the one step that touches the user's folders: all files or none."""

import errno
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from patcher.errors import ExportError, UsageError, summarize
from patcher.toolchain.systems import ENDINGS, reserve

_PREFIX = "pnnx-patcher-"
_NEARLY_FULL = 1 << 20
_LARGEST_BUFFERED = 1 << 25
_PLAIN_WORDS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "a file would pass the limit on its size",
    errno.EROFS: "the folder is read-only",
    errno.EACCES: "the folder is read-only for this user",
    errno.EPERM: "the folder is read-only for this user",
}


def cache_folder() -> Path:
    """Where this package keeps files of its own between runs."""
    return Path(os.getenv("PNNX_PATCHER_CACHE") or user_cache_path("pnnx-patcher")).absolute()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that is removed however the block ends."""
    with (
        _endings_as_exceptions(),
        _errors_of_scratch_work(),
        # Windows cannot delete a file while an array is mapped from it.
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder,
    ):
        require_space(Path(folder), 0)
        try:
            yield Path(folder)
        except (ExportError, RuntimeError):  # pnnx does not notice that a write failed
            require_space(Path(folder), 0)
            raise


def require_writable(paths: Iterable[Path]) -> None:
    """Fails now rather than after the work. Leaves nothing behind."""
    for path in paths:
        with _plain_errors(path):
            if path.is_dir():
                raise UsageError(f"cannot write {path}: it is a folder")
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            if not folder.is_dir():
                raise UsageError(f"cannot write {path}: {folder} is not a folder")
            tempfile.TemporaryFile(dir=folder).close()


def move_all(sources: Mapping[Path, Path]) -> None:
    """Moves each source to its destination, the key. A failure leaves the earlier files."""
    with ExitStack() as cleanup, ExitStack() as rollback:
        staged = {}
        for destination, source in sources.items():
            with _plain_errors(destination):
                for folder in reversed(destination.absolute().parents):
                    if not folder.exists():
                        folder.mkdir()
                        rollback.callback(_remove_if_empty, folder)
                staging = Path(tempfile.mkdtemp(prefix=".pnnx-patcher-", dir=destination.parent))
                for stack in (cleanup, rollback):
                    stack.callback(shutil.rmtree, staging, ignore_errors=True)
                shutil.move(source, staging / "new", shutil.copyfile)
                staged[destination] = staging
        for destination, staging in staged.items():
            with _plain_errors(destination):
                rollback.callback(_put_back, staging, destination)
                with suppress(FileNotFoundError):
                    destination.replace(staging / "old")
                (staging / "new").replace(destination)
        rollback.pop_all()


def _put_back(staging: Path, destination: Path) -> None:
    if os.path.lexists(staging / "old"):
        (staging / "old").replace(destination)
    elif not (staging / "new").exists():
        destination.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def require_space(folder: Path, bytes_needed: int) -> None:
    if shutil.disk_usage(folder).free < bytes_needed + _NEARLY_FULL:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def save_trace(traced: Any, path: Path, size: int) -> None:
    """A failed write aborts the process inside PyTorch, so Python writes, or tries the space."""
    with path.open("wb") as file:
        if size < _LARGEST_BUFFERED:
            file.write(traced.save_to_buffer())
            return
        reserve(file, size + _LARGEST_BUFFERED)
    traced.save(str(path))


@contextmanager
def _errors_of_scratch_work() -> Iterator[None]:
    """The user's own code runs in the block too, and reads files of its own."""
    try:
        yield
    except OSError as error:
        name = str(error.filename or "")
        is_ours = name.startswith(str(Path(tempfile.gettempdir(), _PREFIX)))
        if is_ours or (not name and error.errno in _PLAIN_WORDS):
            with _plain_errors("a temporary folder; TMPDIR chooses its place"):
                raise
        if name:
            raise UsageError(f"cannot use {error.filename}: {error.strerror}") from error
        raise UsageError(summarize(error)) from error


@contextmanager
def _plain_errors(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = _PLAIN_WORDS.get(error.errno or 0, error.strerror or str(error))
        raise UsageError(f"{cause}: cannot write {place}") from error


@contextmanager
def _endings_as_exceptions() -> Iterator[None]:
    def end(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as undo:
        for number in ENDINGS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, end))
        yield
