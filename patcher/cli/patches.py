"""The `patches` command."""

from dataclasses import asdict

from rich.console import Group
from rich.table import Table
from rich.text import Text

from patcher.cli.output import Output
from patcher.lowering.loops.recurrences import NAME, WHY
from patcher.lowering.rules import load_rules
from patcher.plugins import MODULE_PATCHES, RULES, load_plugins


def list_patches(output: Output) -> None:
    load_rules()
    rows = [
        {"name": name, "kind": kind, "targets": p.targets, "why": p.why, "limits": p.limits}
        for kind, registry in (("rule", RULES), ("module patch", MODULE_PATCHES))
        for name, p in sorted(registry.by_name.items())
    ]
    loops = {"name": NAME, "kind": "pass", "targets": ["h = a * h + b"], "why": WHY, "limits": ""}
    rows.append(dict(loops))
    table = Table(box=None, pad_edge=False)
    table.add_column("Name", no_wrap=True)
    for heading in ("Replaces", "Why"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(
            Text(str(row["name"])), Text(", ".join(row["targets"])), Text(str(row["why"]))
        )
    findings = load_plugins()
    shown = Group(table, *(Text(str(finding)) for finding in findings))
    output.add_result({"patches": rows, "findings": list(map(asdict, findings))}, shown)
