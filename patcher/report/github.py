"""A finding as a GitHub workflow command, which shows it beside the line."""

import os
from pathlib import Path

from patcher.report.findings import Finding


def annotation(finding: Finding) -> str:
    properties = {"title": f"pnnx-patcher: {finding.code}"}
    file, workspace = Path(finding.origin.file), Path(os.getenv("GITHUB_WORKSPACE") or Path.cwd())
    if finding.origin.file and file.is_relative_to(workspace):
        place = {"file": file.relative_to(workspace).as_posix(), "line": str(finding.origin.line)}
        properties = place | properties
    listed = ",".join(
        f"{key}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    text = "\n".join(
        filter(None, (finding.message, finding.origin.place, finding.why, finding.next))
    )
    return f"::{finding.severity} {listed}::{_escaped(text)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
