"""Finds the model that a MODEL argument names."""

import importlib
import importlib.util
import re
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from patcher.errors import PatcherError, UsageError, nearest_hint, summarize
from patcher.sources.arguments import binds, signature_of
from patcher.sources.hubs import from_hugging_face, from_timm
from patcher.sources.source import Source


def load_named(name: str, trust_remote_code: bool, as_pipeline: bool) -> Source | None:
    """None if the name is a file's."""
    place, _, member = name.rpartition(":")
    if Path(name).suffix == ".py":
        raise UsageError(f"name the model in the file too, as in {name}:build_model")
    try:
        if name.startswith("hf:"):
            return from_hugging_face(name.removeprefix("hf:"), trust_remote_code, as_pipeline)
        if name.startswith("timm:"):
            return from_timm(name.removeprefix("timm:"))
        if place and re.fullmatch(r"[\w.]+", member) and not Path(name).exists():
            return _from_module(_import(place), member, as_pipeline)
    except PatcherError:
        raise
    except (Exception, SystemExit) as error:
        is_from_hub = name.startswith(("hf:", "timm:"))  # whose advice comes after the first line
        why = f"{type(error).__name__}: {str(error).strip()}" if is_from_hub else summarize(error)
        raise UsageError(f"cannot load {name}: {why}") from error
    return None


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(place)
    path = Path(place).resolve()
    if not path.is_file():
        raise UsageError(f"cannot read {place}: No such file")
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_module(module: ModuleType, member: str, as_pipeline: bool) -> Source:
    """A function that needs no argument builds the model. Any other is a pipeline itself."""
    first = member.partition(".")[0]
    if not hasattr(module, first):
        raise UsageError(f"{module.__name__} has no {first}{nearest_hint(first, dir(module))}")
    found: Any = reduce(getattr, member.split("."), module)
    if callable(found) and not isinstance(found, nn.Module):
        found = found if as_pipeline and not binds(signature_of(found), (), {}) else found()
    model, *inputs = found if isinstance(found, tuple) and len(found) in (2, 3) else (found,)
    if not (isinstance(model, nn.Module) or as_pipeline):
        raise UsageError(
            f"{member} must be a module, or return a module or (module, inputs); "
            f"got {type(model).__name__}{'; add --task pipeline' if callable(model) else ''}"
        )
    return Source(model, member.replace(".", "_"), None, *inputs)
