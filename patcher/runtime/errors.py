"""The exceptions that a program sees, and the helpers that word them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class PatcherError(Exception):
    """The base of every error that this package raises."""


class UsageError(PatcherError):
    """The call or a file is bad. The command line exits with 2."""


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"this needs {error.name}: {install_advice(name)}") from error


def install_advice(extra: str) -> str:
    """The package is in no index, so a command with its name could fetch a stranger's."""
    folder = "./patcher/runtime" if __package__ == "patcher_runtime" else "."
    return f'in your checkout of pnnx-patcher, run pip install "{folder}[{extra}]"'


def summarize(error: BaseException) -> str:
    """One line for an exception from foreign code."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # TorchScript puts its own traceback first and the cause last.
    cause = lines[-1:] if "TorchScript" in "".join(lines[:1]) else lines[:1]
    name = type(error).__name__
    return ": ".join([name, *(line.removeprefix(f"{name}: ") for line in cause)])


def nearest_hint(name: str, known: Iterable[str], always: bool = False) -> str:
    """The end of a message about a name that does not exist."""
    found = get_close_matches(name, list(known), 1, 0 if always else 0.6)
    return "".join(f"; did you mean {near}?" for near in found)
