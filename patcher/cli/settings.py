"""Reads pnnx's `key=value` arguments. Unlike pnnx, it ignores none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import UsageError, nearest_hint
from patcher.sources.inputshape import InputShape, parse_shapes
from patcher.sources.spec import MEDIA

_PATHS = ("pnnxparam", "pnnxbin", "pnnxpy", "pnnxonnx", "ncnnparam", "ncnnbin", "ncnnpy")
_SHAPES = ("inputshape", "inputshape2")
KEYS = (*_PATHS, *_SHAPES, "input", "input2", "fp16", "optlevel", "device", "customop", "moduleop")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


@dataclass(frozen=True)
class Settings:
    paths: dict[str, Path]
    inputshape: list[InputShape] | None
    inputshape2: list[InputShape] | None
    input: list[str]
    input2: list[str]
    fp16: bool
    optlevel: int | None
    device: str | None
    customop: list[str]
    moduleop: list[str]


def are_media(paths: Sequence[str]) -> bool:
    """Pictures and sounds give values, and leave the sizes to the model or to `inputshape`."""
    return bool(paths) and all(Path(path.strip()).suffix.lower() in MEDIA for path in paths)


def parse_settings(words: Sequence[str]) -> Settings:
    given = _by_key(words)
    for shapes, arrays in (("inputshape", "input"), ("inputshape2", "input2")):
        if shapes in given and arrays in given and not are_media(given[arrays].split(",")):
            raise UsageError(f"give {shapes} or {arrays}, not both")
    if given.get("fp16", "1").lower() not in _SWITCH:
        raise UsageError(f"fp16 must be 0 or 1, not {given['fp16']!r}")
    if given.get("optlevel", "2") not in ("0", "1", "2"):
        raise UsageError(f"optlevel must be 0, 1 or 2, not {given['optlevel']!r}")

    def shapes_in(key: str) -> list[InputShape] | None:
        return parse_shapes(given[key]) if key in given else None

    def list_in(key: str) -> list[str]:
        return [item.strip() for item in given.get(key, "").split(",") if item.strip()]

    return Settings(
        {key: Path(given[key]).expanduser() for key in _PATHS if key in given},
        shapes_in("inputshape"),
        shapes_in("inputshape2"),
        list_in("input"),
        list_in("input2"),
        _SWITCH[given.get("fp16", "1").lower()],
        int(given["optlevel"]) if "optlevel" in given else None,
        given.get("device"),
        list_in("customop"),
        list_in("moduleop"),
    )


def _by_key(words: Sequence[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    key = ""
    for word in words:
        word = word.replace("\uff1d", "=")  # as a Chinese keyboard types it
        if "=" not in word:
            if key not in _SHAPES:
                raise UsageError(
                    f"expected key=value, such as 'inputshape=[1,3,224,224]': {word!r}"
                )
            given[key] += f" {word}"  # the shell has split `[1, 3, 8, 8]`
            continue
        key, _, value = word.partition("=")
        key = key.strip("'\" ")
        if key not in KEYS:
            hint = nearest_hint(key.lower(), KEYS, always=True)
            raise UsageError(f"there is no argument {key!r}{hint}")
        if key in given:
            raise UsageError(f"{key} is given twice")
        given[key] = value
    if empty := [key for key, value in given.items() if not value.strip()]:
        raise UsageError(f"{empty[0]} has no value")
    return given
