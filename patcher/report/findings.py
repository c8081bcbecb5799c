"""A finding: one thing that the user should know, with its place, its cause and a next step."""

import linecache
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

LOG_LINES_SHOWN = 20


@dataclass(frozen=True)
class Origin:
    """Where an operation stands in the user's model. Unknown parts are empty."""

    module: str = ""
    module_type: str = ""
    file: str = ""
    line: int = 0
    work: str = ""  # that it is part of: attention, nms or experts

    @property
    def location(self) -> str:
        if not self.file:
            return ""
        path = Path(self.file)
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.line}"

    @property
    def source(self) -> str:
        # A model file can name any path, and only Python source is ours to show.
        is_python = self.file.endswith(".py") or self.file in linecache.cache
        return linecache.getline(self.file, self.line).strip() if is_python else ""

    @property
    def place(self) -> str:
        if not self.module_type:
            return self.module
        return f"{self.module or 'the model'} ({self.module_type})"


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    severity: Literal["error", "warning"] = "error"
    origin: Origin = Origin()
    why: str = ""
    next: str = ""
    log: str = ""
    count: int = 1
    stage: str = ""  # of a mismatch: patch, TorchScript, pnnx or ncnn
    layer: str = ""

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        prefix = f"{self.origin.location}: " if self.origin.file else ""
        lines = [f"{prefix}{self.severity}[{self.code}] {self.message}"]
        if self.origin.source:
            lines.append(f"    {self.origin.source}")
        more = f", and {self.count - 1} more" if self.count > 1 and self.origin.place else ""
        place = self.origin.place + more
        log = "\n".join(self.log.strip().splitlines()[-LOG_LINES_SHOWN:])
        for label, text in (("in", place), ("why", self.why), ("next", self.next), ("log", log)):
            if text:
                lines.append(f"  {label + ':':<6}{textwrap.indent(text, ' ' * 8).lstrip()}")
        return "\n".join(lines)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.is_error for finding in findings)


def merge_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Counts a fault once when a loop or a stack of like blocks meets it many times."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        key = (finding.code, finding.message, finding.origin.file, finding.origin.line)
        first = merged.get(key)
        merged[key] = replace(first, count=first.count + finding.count) if first else finding
    return list(merged.values())
