"""The exceptions that an export raises, beside those of the runtime."""

from collections.abc import Iterable

from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.runtime.errors import PatcherError as PatcherError
from patcher.runtime.errors import UsageError as UsageError
from patcher.runtime.errors import install_advice as install_advice
from patcher.runtime.errors import nearest_hint as nearest_hint
from patcher.runtime.errors import needs_extra as needs_extra
from patcher.runtime.errors import summarize as summarize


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
