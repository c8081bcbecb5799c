"""The reference of the commands and of the Python functions, from their declarations."""

import inspect
from typing import Any

import typer.main
from operator_pages import STAMP, table

import patcher
from patcher.cli.main import app
from patcher.sources.options import DECLARED, Options

COMMANDS_INTRODUCTION = """\
Every command takes `--help`. Progress goes to stderr. The exit status is 0 if all is well, 1 if the
model has errors, wrong input shapes among them, and 2 if the call or a file is bad.
[Models and inputs](../inputs.md) has the forms of MODEL and of `KEY=VALUE`."""
API_INTRODUCTION = """\
[Exporting from Python](../python.md) shows these functions in use. A keyword that is left at `None`
has the default of the [option](commands.md#convert) of that name."""


def described(name: str, text: str | None, default: Any) -> str:
    default = getattr(Options(), name) if name in DECLARED else default
    is_shown = isinstance(default, int | float | str) and not isinstance(default, bool)
    return f"{text or ''}{f' The default is {default}.' * is_shown}"


def command_section(name: str, command: Any, shown: set[tuple[str, str]]) -> list[str]:
    """An option is described under the first command that has it."""
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    rows, repeated = [], []
    for option in (x for x in command.params if x not in arguments):
        if (key := (option.opts[-1], option.help)) in shown:
            repeated.append(f"`{option.opts[-1]}`")
            continue
        shown.add(key)
        spelling = " ".join([", ".join(option.opts), *filter(None, [option.metavar])])
        text = described(option.name, option.help, option.default)
        rows.append((f"`{spelling.replace('|', ' or ')}`", text))
    usage = " ".join(["pnnx-patcher", name, "[OPTIONS]", *(x.metavar for x in arguments)])
    parts = [f"## {name}", f"`{usage}`", command.help]
    parts += [table(("Option", "Meaning"), rows)] * bool(rows)
    return parts + [f"It also takes {', '.join(repeated)}, as above."] * bool(repeated)


def commands_page() -> str:
    parts, shown = ["# Commands and options", STAMP, COMMANDS_INTRODUCTION], set()
    for name, command in typer.main.get_command(app).commands.items():
        parts += command_section(name, command, shown)
    return "\n\n".join(parts) + "\n"


def api_page() -> str:
    parts = ["# Python functions", STAMP, API_INTRODUCTION]
    for name in sorted(patcher.__all__, key=lambda name: (name[0].isupper(), name)):
        member = getattr(patcher, name)
        parts.append(f"## {name}")
        if not inspect.isclass(member):
            signature = inspect.signature(member)
            given = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
            public = [x for x in given if not x.name.startswith("_")]
            parts.append(f"`patcher.{name}{inspect.Signature(public)}`")
        parts.append(inspect.getdoc(member))
    return "\n\n".join(parts) + "\n"
