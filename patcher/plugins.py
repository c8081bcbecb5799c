"""The plugin interface: the registries of rules and module patches, and their discovery."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from patcher.errors import UsageError, summarize
from patcher.report.findings import Finding

ENTRY_POINT_GROUP = "pnnx_patcher.patches"

# Set while the reference is computed. Whatever stands in for part of the model says so here.
REFERENCE_NOTES: ContextVar[set[str] | None] = ContextVar("reference_notes", default=None)
SCAN_REFERENCE = "the reference for each selective scan is a plain float64 loop"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Patch:
    """A replacement for operators (a rule) or for a library's function (a module patch)."""

    function: Callable[..., Any]
    targets: tuple[str, ...]
    why: str
    limits: str = ""
    versions: str = ""
    is_kernel: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith("patcher.")


class Registry:
    def __init__(self) -> None:
        self.by_name: dict[str, Patch] = {}
        self.by_target: defaultdict[str, list[Patch]] = defaultdict(list)

    def add(self, patch: Patch) -> None:
        if previous := self.by_name.get(patch.name):
            # The same module may define it again, as a notebook cell that is run twice does.
            if previous.function.__module__ != patch.function.__module__:
                home = previous.function.__module__
                raise UsageError(f"{home} already has a patch named {patch.name!r}")
            self.remove(patch.name)
        self.by_name[patch.name] = patch
        for target in patch.targets:
            self.by_target[target].append(patch)

    def remove(self, name: str) -> None:
        patch = self.by_name.pop(name)
        for target in patch.targets:
            self.by_target[target].remove(patch)


RULES = Registry()
MODULE_PATCHES = Registry()


def rule(*operators: object, why: str, limits: str = "") -> Callable[[Function], Function]:
    """Registers a function of tensors that stands in for `operators`.

    An operator is `torch.ops.aten.lerp`, one overload of it, or a name such as "mylib::scan".
    The function takes the operator's arguments, and may raise `Unsupported` to decline.
    """
    names = tuple(str(operator).replace("::", ".") for operator in operators)
    if not names or not all(all(map(str.isidentifier, n.split("."))) and "." in n for n in names):
        raise UsageError(
            f"a rule is for operators such as torch.ops.aten.lerp or 'mylib::scan', not {names}"
        )

    def register(function: Function) -> Function:
        RULES.add(Patch(function, names, why, limits=limits))
        return function

    return register


def module_patch(
    *targets: str, why: str, versions: str = "", kernel: bool = False
) -> Callable[[Function], Function]:
    """Registers a function that stands in for "package.module:Class.method" during capture.

    It may call the original by its usual name, or return `NotImplemented` to leave the call to it.
    `versions` is a specifier such as ">=5", which the target's package must meet.
    With `kernel`, it also stands in for the reference wherever the original gives no result.
    """
    if not targets or not all(isinstance(t, str) and t.count(":") in (1, 2) for t in targets):
        raise UsageError(f"a module patch is for 'package.module:name' or 'lib::op', not {targets}")

    def register(function: Function) -> Function:
        MODULE_PATCHES.add(Patch(function, targets, why, versions=versions, is_kernel=kernel))
        return function

    return register


@cache
def load_plugins() -> tuple[Finding, ...]:
    """Imports every installed plugin. One that fails is reported, and the rest go on."""
    from importlib.metadata import entry_points  # slow, and of no use to `load`

    findings = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            message = f"the plugin {entry.name} ({entry.value}) could not be loaded"
            findings.append(Finding("plugin-failed", message, "warning", why=summarize(error)))
    return tuple(findings)
