"""The devices that a model can be checked against. Their limits are data, in profiles.toml."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from patcher.errors import UsageError, nearest_hint
from patcher.sources.spec import Profile


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def target_names() -> list[str]:
    return [name for name in _tables() if not name.startswith("_")]


def find_targets(
    names: Iterable[str], changes: Mapping[str, Any] | None = None
) -> tuple[Profile, ...]:
    """A change applies to each target that has the limit."""
    targets = []
    for name in dict.fromkeys(names):
        is_remote = re.match(r"ssh:|adb(:|\+|$)", str(name))
        if not is_remote and name not in target_names():
            hint = nearest_hint(str(name), target_names(), always=True)
            raise UsageError(f"there is no target {name!r}{hint}")
        limits = _flat("_remote" if is_remote else name)
        settings = {key: limits.pop(key) for key in ("runs_here", "repeat") if key in limits}
        targets.append(Profile(name, limits.pop("class"), limits, **settings))
    for written, value in (changes or {}).items():
        key = written.replace("-", "_")
        if not (owners := [target for target in targets if key in target.limits]):
            known = ", ".join(sorted({key for target in targets for key in target.limits}))
            raise UsageError(
                f"no chosen target has the limit {written!r}; they have {known or 'none'}"
            )
        for target in owners:
            target.limits[key] = _changed(written, target.limits[key], value)
    return tuple(targets)


def _flat(name: str) -> dict[str, Any]:
    own = dict(_tables()[name])
    return _merged(_flat(own.pop("like")), own) if "like" in own else own


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    tables = {key: _merged(base[key], own[key]) for key in own if isinstance(base.get(key), dict)}
    return base | own | tables


def _changed(key: str, old: Any, new: Any) -> Any:
    if isinstance(old, int) and str(new).isdecimal() and int(new) > 0:
        return int(new)
    if isinstance(old, str) and isinstance(new, str):
        return new.replace(",", " ")
    if isinstance(old, dict) and isinstance(new, dict):
        return _merged(old, new)
    wanted = {int: "a positive whole number", str: "names, in one string"}.get(type(old), "a table")
    raise UsageError(f"the limit {key} must be {wanted}, not {new!r}")
