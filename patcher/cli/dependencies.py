"""Notes every file that a model's code reads, and keeps one model's imports from the next."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from importlib import import_module, invalidate_caches
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from patcher.toolchain.systems import chdir

# These open files in compiled code, where Python's audit hooks do not see it.
_NATIVE_READERS = (("safetensors", "safe_open"), ("torch.jit", "load"), ("torch", "from_file"))
_NOT_FILES = ("/proc/", "/sys/", "/dev/")

_recording: list[set[str]] = []


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(folder + os.sep for folder in folders)


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_library_folders())


@contextmanager
def isolated(root: Path | None) -> Iterator[None]:
    """Two models may each have a `utils.py`, and each must get its own, as it now is on disk."""
    modules, search_path = set(sys.modules), list(sys.path)
    path_stats = SourceFileLoader.path_stats

    def source_only(loader: Any, path: str) -> Any:
        # Bytecode is trusted by size and whole seconds, which misses a quick edit.
        if not (is_installed(path) or _is_ours(path)):
            raise OSError
        return path_stats(loader, path)

    invalidate_caches()
    with ExitStack() as undo, chdir(root or Path.cwd()):
        _replace(SourceFileLoader, "path_stats", source_only, undo)
        try:
            yield
        finally:
            added = tuple(os.path.join(p, "") for p in sys.path if p not in search_path)  # noqa: PTH118
            sys.path[:] = search_path
            for name in sys.modules.keys() - modules:
                places = _places_of(sys.modules[name])
                if any(
                    p.startswith(added) and not (is_installed(p) or _is_ours(p)) for p in places
                ):
                    del sys.modules[name]


@contextmanager
def recorded_reads() -> Iterator[set[str]]:
    """Files that were read or looked for, folders that were listed, and all imported code."""
    paths: set[str] = set()
    _install_hook()
    with ExitStack() as undo:
        for module, name in _NATIVE_READERS:
            with suppress(ImportError, AttributeError):
                owner = import_module(module)
                _replace(owner, name, _noting(getattr(owner, name)), undo)
        _recording.append(paths)
        try:
            yield paths
        finally:
            _recording.pop()
            paths.update(p for module in list(sys.modules.values()) for p in _places_of(module))
            paths.update(str(Path(entry).absolute()) for entry in sys.path)


def _is_ours(path: str) -> bool:
    package = Path(__file__).parents[1]
    return any(Path(path).is_relative_to(p) for p in (package, package.with_name("model_patches")))


def _places_of(module: Any) -> list[str]:
    namespace = (
        object.__getattribute__(module, "__dict__") if hasattr(type(module), "__dict__") else {}
    )
    spec = namespace.get("__spec__")
    folders = getattr(getattr(spec, "submodule_search_locations", None), "_path", ())
    file = namespace.get("__file__")
    return [file] if isinstance(file, str) and Path(file).is_absolute() else list(folders)


def _replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def read(*args: Any, **kwargs: Any) -> Any:
        _note(next(iter((*args, *kwargs.values())), None))
        return function(*args, **kwargs)

    return read


def _note(path: Any) -> None:
    if _recording and isinstance(path, str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        if not (name.startswith(_NOT_FILES) or name.endswith(".pyc")):
            _recording[-1].add(name)


@cache
def _install_hook() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        is_read = event == "open" and not args[2] & (os.O_WRONLY | os.O_CREAT)
        if is_read or event in ("os.listdir", "os.scandir"):
            _note(args[0])

    sys.addaudithook(hook)
