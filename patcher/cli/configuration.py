"""Reads `[tool.pnnx-patcher]` from the nearest pyproject.toml."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patcher.errors import UsageError, nearest_hint
from patcher.sources.options import DECLARED

TABLE = "tool.pnnx-patcher.models"

# The other keys are pnnx's own arguments.
_KINDS = {name.replace("_", "-"): about["kind"] for name, about in DECLARED.items()}
_KINDS["model"] = _KINDS["task"]  # a string


def find_models(start: Path) -> tuple[Path, dict[str, Any]]:
    """The folder of the file, and each model's table by its name."""
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        if path.is_file() and (ours := _our_table(path)) is not None:
            if not isinstance(ours, dict):
                raise UsageError(f"{path}: tool.pnnx-patcher must be a table")
            for key in ours.keys() - {"models"}:
                raise UsageError(f"{path}: unknown key {key!r}; a model goes in [{TABLE}.NAME]")
            models = ours.get("models")
            if not (models and isinstance(models, dict)):
                raise UsageError(f"{path} lists no model; add a table [{TABLE}.NAME]")
            return path.parent, models
    raise UsageError(f"give a MODEL, or list some in pyproject.toml as [{TABLE}.NAME]")


def split_table(table: Any, pnnx_keys: tuple[str, ...]) -> tuple[dict[str, Any], list[str]]:
    """The options, and pnnx's arguments as the command line would have them."""
    if not isinstance(table, Mapping):
        raise UsageError(f"each model is a table of its own, [{TABLE}.NAME]")
    options, words = {}, []
    for written, value in table.items():
        key = written.replace("_", "-")
        if key in pnnx_keys:
            words.append(f"{key}={_as_argument(key, value)}")
        elif key not in _KINDS:
            hint = nearest_hint(key, [*_KINDS, *pnnx_keys], always=True)
            raise UsageError(f"unknown key {written!r}{hint}")
        elif type(value) not in _KINDS[key].in_toml:
            raise UsageError(f"{written} must be {_KINDS[key].words}, not {value!r}")
        else:
            options[key.replace("-", "_")] = value
    if "model" not in options:
        raise UsageError('the key `model` is missing, as in model = "net.py:build"')
    return options, words


def _our_table(path: Path) -> Any:
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not saved as UTF-8 ({error})") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    return tools.get("pnnx-patcher") if isinstance(tools, dict) else None


def _as_argument(key: str, value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    is_one_shape = key.startswith("inputshape") and any(isinstance(n, int) for n in value)
    items = [value] if is_one_shape else value
    return ",".join(
        item if isinstance(item, str) else json.dumps(item, default=str) for item in items
    )
