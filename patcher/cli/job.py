"""One model, with all that the user said about it, on the command line or in pyproject.toml."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patcher.cli.configuration import find_models, split_table
from patcher.cli.settings import KEYS, Settings, parse_settings
from patcher.errors import UsageError
from patcher.sources.inputshape import SizeLimits
from patcher.sources.spec import DEFAULT_TIMEOUT, ExportSpec, Normalization, Quantization
from patcher.targets.profiles import find_targets


@dataclass(frozen=True)
class Job:
    model: str
    settings: Settings
    spec: ExportSpec
    output: Path | None
    html: Path | None
    onnx: bool
    trust_remote_code: bool
    cpp: bool
    until: tuple[str, ...]
    normalization: Normalization
    generation: Mapping[str, Any]
    name: str = ""  # of its table in pyproject.toml
    root: Path | None = None  # where its relative paths start, if not here


def make_job(
    words: Sequence[str], given: Mapping[str, Any], name: str = "", root: Path | None = None
) -> Job:
    """`words` are pnnx's arguments, and `given` has the options that were set."""
    settings, usual = parse_settings(words), SizeLimits()
    limits = SizeLimits(
        given.get("max_elements", usual.elements), given.get("max_rank", usual.rank)
    )
    for shape in (*(settings.inputshape or ()), *(settings.inputshape2 or ())):
        limits.check(shape)
    output, html = (Path(given[key]) if key in given else None for key in ("output", "report"))
    targets = find_targets(_names(given.get("target", ())), _changes(given.get("limit", {})))
    spec = ExportSpec(
        settings.fp16,
        given.get("tolerance"),
        given.get("timeout", DEFAULT_TIMEOUT),
        _names(given.get("disable", ())),
        targets,
        given.get("repeat"),
        html is not None,
        _state(given.get("state", {})),
        given.get("task"),
        Quantization.of(*map(given.get, ("quantize", "calibration", "max_loss", "task"))),
        given.get("max_count"),
        given.get("profile", False),
    )
    onnx, trust, cpp = (given.get(key, False) for key in ("onnx", "trust_remote_code", "cpp"))
    until, stated = (
        _names(given.get("until", ())),
        Normalization.of(given.get("mean"), given.get("std")),
    )
    changes = {key: _literal(x) for key, x in _changes(given.get("generation", {})).items()}
    if changes and not spec.task:
        raise UsageError("generation has no effect without task=generate")
    asked = output, html, onnx, trust, cpp, until, stated, changes
    return Job(given["model"], settings, spec, *asked, name, root)


def configured_jobs(given: Mapping[str, Any]) -> dict[str, Callable[[], Job]]:
    """By name. Each is made when it is due, so that one bad table does not stop the others."""
    root, tables = find_models(Path.cwd())
    here = {
        key: value.absolute() if isinstance(value, Path) else value for key, value in given.items()
    }
    if "report" in here and len(tables) > 1:
        raise UsageError("--report is for one model; give each its own `report` in pyproject.toml")

    def maker(name: str) -> Callable[[], Job]:
        def make() -> Job:
            options, words = split_table(tables[name], KEYS)
            return make_job(words, options | here, name, root)

        return make

    return {name: maker(name) for name in tables}


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    return tuple(name.strip() for item in items for name in str(item).split(","))


def _state(given: Mapping[str, str] | Iterable[str]) -> Mapping[str, str]:
    pairs = _changes(given if isinstance(given, Mapping) else _names(given))
    if "" in pairs.values():
        raise UsageError("--state takes an input and an output, as in --state h=h_next")
    return pairs


def _literal(value: Any) -> Any:
    """A number, a list, True, False or None, where the text is one."""
    try:
        return ast.literal_eval(value.capitalize()) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value


def _changes(given: Mapping[str, Any] | Iterable[str]) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    return {key: value for key, _, value in (word.partition("=") for word in given)}
