"""Shows progress on stderr and the result on stdout, and turns errors into the exit status."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict
from types import TracebackType
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from patcher.cli.progress import Progress
from patcher.errors import ExportError, PatcherError
from patcher.report.github import annotation
from patcher.report.progress import watchers
from patcher.report.summary import Report

MODEL_HAS_ERRORS, BAD_CALL, INTERRUPTED = 1, 2, 130
_STYLES = {
    r"\berror(\[[\w-]+\]|:)|(?m:^Failed with.*)": "bold red",
    r"\bwarning\[[\w-]+\]": "bold yellow",
    r"(?m)^(Verified|No errors).*": "bold green",
    r"(?m)^((Patched|Inputs|Time|On a phone|Quantised|Targets|Wrote):|== .*)": "bold",
}


class Output:
    """A command runs inside it."""

    def __init__(self, as_json: bool, github: bool = False) -> None:
        self._as_json, self._github = as_json, github
        self._status = 0
        self._result: dict[str, Any] = {"findings": []}
        self._section = self._result  # where the model that is being worked on reports
        for stream in (x for x in (sys.stdout, sys.stderr) if isinstance(x, io.TextIOWrapper)):
            stream.reconfigure(errors="backslashreplace")  # a console may lack a name's letters
        self._stdout, self._stderr = Console(file=sys.stdout), Console(file=sys.stderr)
        self._progress = Progress(self._stderr)
        self._redirection = ExitStack()

    def __enter__(self) -> "Output":
        watchers.append(self._progress.step)
        if self._as_json:  # whatever the user's code prints must not spoil the JSON
            self._redirection.enter_context(redirect_stdout(sys.stderr))
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        watchers.remove(self._progress.step)
        self._progress.stop()
        self._redirection.close()
        if isinstance(error, PatcherError | KeyboardInterrupt):
            self._add_error(error)
        elif isinstance(error, SystemExit):  # a script's own
            self._status = int(bool(error.code))
        elif error:
            return
        if self._as_json:
            print(json.dumps({**self._result, "ok": not self._status}, indent=2, default=str))
        if self._status and not isinstance(error, SystemExit):
            raise typer.Exit(self._status)

    @contextmanager
    def for_model(self, name: str) -> Iterator[None]:
        """One of several. Its failure is reported, and the rest go on."""
        self._section = self._result.setdefault("models", {}).setdefault(name, {})
        self._show(_styled(f"== {name}"))
        try:
            yield
        except PatcherError as error:
            self._add_error(error, f"{name}: ")
        finally:
            self._result["findings"] += self._section.get("findings", [])
            self._section = self._result

    def stream(self, piece: str) -> None:
        if not self._as_json:
            self._stdout.out(piece, end="", highlight=False)

    def remark(self, text: str) -> None:
        self._stderr.print(_styled(text), soft_wrap=True)

    def add_report(self, report: Report) -> None:
        self._status = max(self._status, 0 if report.ok else MODEL_HAS_ERRORS)
        self.add_result({"ok": report.ok, **asdict(report)}, _styled(report))
        for finding in report.findings if self._github else ():
            self._show(Text(annotation(finding)))

    def add_export(self, report: Report) -> None:
        """One of the exports that a script makes."""
        self._result.setdefault("exports", []).append(asdict(report))
        self._show(_styled(report))

    def add_result(self, data: dict[str, Any], shown: RenderableType) -> None:
        self._section |= data
        self._show(Text(shown) if isinstance(shown, str) else shown)

    def _add_error(self, error: BaseException, prefix: str = "") -> None:
        if isinstance(error, ExportError):
            self.add_report(Report(error.findings))
            return
        self._status = max(self._status, BAD_CALL if isinstance(error, Exception) else INTERRUPTED)
        self._section |= {"ok": False, "error": str(error) or "interrupted"}
        self._progress.stop()
        if not self._as_json:
            self._stderr.print(_styled(f"error: {prefix}{self._section['error']}"), soft_wrap=True)

    def _show(self, content: RenderableType) -> None:
        self._progress.stop()
        if not self._as_json:
            self._stdout.print(content, soft_wrap=isinstance(content, Text))


def _styled(content: object) -> Text:
    text = Text(str(content))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    return text
