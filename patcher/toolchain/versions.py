"""Refuses a pnnx or an ncnn that is too old, as other packages install them by themselves."""

from functools import cache
from importlib.metadata import requires, version

from packaging.requirements import Requirement

from patcher.errors import UsageError


@cache
def require_recent_tools() -> None:
    wanted = (
        x for x in map(Requirement, requires("pnnx-patcher") or ()) if x.name in ("pnnx", "ncnn")
    )
    if old := [x for x in wanted if not x.specifier.contains(version(x.name), prereleases=True)]:
        found = " and ".join(f"{x.name} {version(x.name)}" for x in old)
        command = " ".join(f"'{x}'" for x in old)
        raise UsageError(f"pnnx-patcher cannot work with {found}: pip install --upgrade {command}")
