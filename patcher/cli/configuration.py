"""Reads `[tool.pnnx-patcher]` from the nearest pyproject.toml."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patcher.errors import UsageError, nearest_hint
from patcher.toolchain.systems import tomllib

TABLE = "tool.pnnx-patcher.models"

_TEXT, _NUMBER, _SWITCH = (str,), (int, float), (bool,)
_WORDS: dict[object, str] = {_TEXT: "a string", _NUMBER: "a number", _SWITCH: "true or false"}
# The options of the command line. The other keys are pnnx's own arguments.
OPTIONS: dict[str, tuple[type, ...]] = {
    "model": _TEXT, "output": _TEXT, "report": _TEXT, "target": (str, list), "disable": (str, list),
    "state": (dict,), "task": _TEXT, "quantize": _TEXT, "calibration": _TEXT, "max-loss": _NUMBER,
    "mean": (list, str, float, int), "std": (list, str, float, int),
    "limit": (dict,), "tolerance": _NUMBER, "timeout": _NUMBER, "repeat": (int,), "onnx": _SWITCH,
    "max-elements": _NUMBER, "max-rank": (int,), "trust-remote-code": _SWITCH, "cpp": _SWITCH,
    "max-count": (int,), "until": (str, list), "profile": _SWITCH, "generation": (dict,),
}  # fmt: skip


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
        elif key not in OPTIONS:
            hint = nearest_hint(key, [*OPTIONS, *pnnx_keys], always=True)
            raise UsageError(f"unknown key {written!r}{hint}")
        elif type(value) not in OPTIONS[key]:
            wanted = _WORDS.get(OPTIONS[key], " or ".join(kind.__name__ for kind in OPTIONS[key]))
            raise UsageError(f"{written} must be {wanted}, not {value!r}")
        else:
            options[key.replace("-", "_")] = value
    if "model" not in options:
        raise UsageError('the key `model` is missing, as in model = "net.py:build"')
    return options, words


def _our_table(path: Path) -> Any:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # PowerShell saves UTF-16
        tools = tomllib.loads("\n".join(text.splitlines())).get("tool")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not saved as UTF-8 ({error})") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    return tools.get("pnnx-patcher", tools.get("pnnx_patcher")) if isinstance(tools, dict) else None


def _as_argument(key: str, value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    is_one_shape = key.startswith("inputshape") and any(isinstance(n, int) for n in value)
    items = [value] if is_one_shape else value
    return ",".join(
        item if isinstance(item, str) else json.dumps(item, default=str) for item in items
    )
