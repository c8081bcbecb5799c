"""Notes all that a model's code reads, and keeps one model's imports from the next."""

import ast
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from importlib import import_module, invalidate_caches
from importlib.machinery import SourceFileLoader
from itertools import chain
from pathlib import Path
from typing import Any

# These open files in compiled code, where Python's audit hooks do not see it.
_NATIVE_READERS = (
    ("safetensors", "safe_open"), ("safetensors.torch", "safe_open"), ("torch.jit", "load"),
    ("torch", "from_file"),
)  # fmt: skip
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# Compiled packages that open files only through Python, or through the functions above.
_WATCHED = {"numpy", "PIL", "safetensors", "torch", "torchvision", "yaml"}
_UNSEEN_EVENTS = {"os.system", "socket.connect", "sqlite3.connect", "subprocess.Popen"}


@dataclass
class Reads:
    files: set[str] = field(default_factory=set)  # and folders that were listed
    looked_for: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # of the environment
    is_complete: bool = True  # false once the code may have read what we cannot see


_recording: list[Reads] = []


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
def recorded_reads() -> Iterator[Reads]:
    """All imported code counts as read."""
    reads, known = Reads(), set(sys.modules)
    _install_hook()
    with ExitStack() as undo:
        for module, name in _NATIVE_READERS:
            with suppress(ImportError, AttributeError):
                owner = import_module(module)
                _replace(owner, name, _noting(getattr(owner, name), _note), undo)
        environment: Any = type(os.environ)
        get = _noting(environment.__getitem__, lambda key: reads.variables.add(str(key)), 1)
        _replace(environment, "__getitem__", get, undo)
        _replace(os, "stat", _noting(os.stat, partial(_note, only_looked_for=True)), undo)
        _recording.append(reads)
        try:
            yield reads
        finally:
            _recording.pop()
    places = {name: _places_of(module) for name, module in list(sys.modules.items())}
    reads.files.update(chain(*places.values()), (str(Path(x).absolute()) for x in sys.path))
    compiled = {x.partition(".")[0] for x in places if "".join(places[x]).endswith((".so", ".pyd"))}
    unwatched = compiled - _WATCHED - sys.stdlib_module_names
    for path in chain(*(places[name] for name in places.keys() - known)):
        if path.endswith(".py") and not (is_installed(path) or _is_ours(path)):
            reads.is_complete &= not _may_read_unseen(Path(path), unwatched)


def _may_read_unseen(source: Path, unwatched: set[str]) -> bool:
    """Whether the user's file imports compiled code that may open files by itself."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            names = [".".join(filter(None, (module, alias.name))) for alias in node.names]
            if any(x.partition(".")[0] in unwatched or "torchvision.io" in x for x in names):
                return True
    return False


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


def _noting(
    function: Callable[..., Any], note: Callable[[Any], None], place: int = 0
) -> Callable[..., Any]:
    @wraps(function)
    def read(*args: Any, **kwargs: Any) -> Any:
        note(next(iter((*args, *kwargs.values())[place:]), None))
        return function(*args, **kwargs)

    return read


def _note(path: Any, only_looked_for: bool = False) -> None:
    if _recording and isinstance(path, str | bytes | os.PathLike):
        name, reads = os.path.abspath(os.fsdecode(path)), _recording[-1]  # noqa: PTH100
        if not (name.startswith(_NOT_FILES) or name.endswith(".pyc")):
            (reads.looked_for if only_looked_for else reads.files).add(name)


@cache
def _install_hook() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        is_read = event == "open" and not args[2] & (os.O_WRONLY | os.O_CREAT)
        if is_read or event in ("os.listdir", "os.scandir"):
            _note(args[0])
        elif event in _UNSEEN_EVENTS and _recording and not _is_importing():
            _recording[-1].is_complete = False

    sys.addaudithook(hook)


def _is_importing() -> bool:
    """Whether a library is being imported. Some run programs then, to look at the machine."""
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    )
    innermost = next((x for x in frames if x.f_globals["__name__"] != "__main__"), None)
    return bool(innermost and is_installed(innermost.f_code.co_filename))
