"""Finds what a module patch's target names among the imported modules, and swaps it."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from packaging.specifiers import SpecifierSet
from torch import nn

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_MISSING = object()


def modules_for(target: str, versions: str) -> list[str]:
    """`*.name` is for a file that projects copy, and so import under any package."""
    name = target.partition(":")[0]
    if name.startswith("*."):
        return _ending_in(name[2:], len(sys.modules), next(reversed(sys.modules)))
    library = sys.modules.get(name.partition(".")[0])
    installed = getattr(library, "__version__", None)
    is_met = not (versions and installed) or SpecifierSet(versions).contains(installed, True)
    return [name] if library and is_met else []


@lru_cache
def _ending_in(name: str, *state_of_imports: object) -> list[str]:
    """Every run of the model asks, so the answer is kept until a module comes or goes."""
    return [key for key in list(sys.modules) if key.endswith(f".{name}") or key == name]


def is_borrowed(module_name: str, path: str) -> bool:
    """Whether a copied file only imports this name, which then is another library's function."""
    found = getattr(sys.modules.get(module_name), path, None)
    home = getattr(found, "__module__", module_name)
    return home != module_name and _holds(sys.modules.get(home), path, found)


def swap(module_name: str, path: str, wrap: Wrap, undo: ExitStack, model: nn.Module) -> bool:
    """Returns False if the target does not exist."""
    if module_name not in sys.modules:
        return _could_be_imported(module_name)
    *parents, name = path.split(".")
    owner: Any = sys.modules[module_name]
    for parent in parents:
        owner = getattr(owner, parent, _MISSING)
    if owner is _MISSING or not hasattr(owner, name):
        return False
    original = inspect.getattr_static(owner, name, None) or getattr(owner, name)
    if original is None:  # an optional kernel that is not installed
        return True
    is_wrapped = isinstance(original, staticmethod | classmethod)
    stand_in = type(original)(wrap(original.__func__)) if is_wrapped else wrap(original)
    # `from library import function` leaves a reference in every module that does it.
    importers = (m for m in list(sys.modules.values()) if _holds(m, name, original))
    for holder in [owner] if parents else {owner, *importers}:
        if name in vars(holder):
            undo.callback(setattr, holder, name, vars(holder)[name])
        else:
            undo.callback(delattr, holder, name)
        setattr(holder, name, stand_in)
    for attributes in () if parents else map(vars, model.modules()):  # `self.scan = scan_fn`
        for key in [key for key, value in attributes.items() if value is original]:
            undo.callback(attributes.__setitem__, key, original)
            attributes[key] = stand_in
    return True


def _holds(module: Any, name: str, value: Any) -> bool:
    if not inspect.ismodule(module):
        return False
    return object.__getattribute__(module, "__dict__").get(name) is value


def _could_be_imported(module_name: str) -> bool:
    """Looks only as deep as it can without importing a package."""
    parent = module_name.rpartition(".")[0]
    if parent not in sys.modules:
        return _could_be_imported(parent)
    return hasattr(sys.modules[parent], "__path__") and find_spec(module_name) is not None
