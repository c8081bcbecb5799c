"""The exceptions that users see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from patcher.report.findings import Finding
from patcher.report.summary import Report


class PatcherError(Exception):
    """The base of every error that this package raises."""


class UsageError(PatcherError):
    """The call or a file is bad. The command line exits with 2."""


class ExportError(PatcherError):
    """The model cannot be converted, or the result is wrong. The command line exits with 1."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        self.report = Report()  # what else was found before the run stopped
        super().__init__(self.findings)

    def __str__(self) -> str:
        errors_first = sorted(self.findings, key=lambda finding: not finding.is_error)
        return "\n".join(map(str, errors_first))


class Journal:
    """Adds up the stages' reports. An `ExportError` that leaves its block takes them along."""

    def __init__(self) -> None:
        self.report = Report()

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ExportError):
            error.report = self.report + error.report

    def add(self, part: Report | Iterable[Finding]) -> None:
        self.report += part if isinstance(part, Report) else Report(list(part))

    def stop_at_errors(self) -> None:
        if errors := [finding for finding in self.report.findings if finding.is_error]:
            raise ExportError(errors)


class Unsupported(PatcherError):
    """Raised by a rule to decline a call. The message is the reason that the user reads."""


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"this needs {error.name}: {install_advice(name)}") from error


def install_advice(extra: str) -> str:
    """The package is in no index, so a command with its name could fetch a stranger's."""
    return f'in your checkout of pnnx-patcher, run pip install ".[{extra}]"'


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
