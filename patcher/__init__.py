"""Convert PyTorch models to ncnn through pnnx, and prove that the result matches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from patcher.errors import ExportError, PatcherError, Unsupported, UsageError
from patcher.plugins import module_patch, rule

if TYPE_CHECKING:
    from patcher.api.functions import check, export, patch
    from patcher.api.stock.tracing import trace
    from patcher.api.stock.wrapping import wrapped
    from patcher.graph.claims import assume
    from patcher.graph.marks import marked
    from patcher.runtime.loader import load
    from patcher.scans.selective import selective_scan

__all__ = [
    "ExportError",
    "PatcherError",
    "Unsupported",
    "UsageError",
    "assume",
    "check",
    "export",
    "load",
    "marked",
    "module_patch",
    "patch",
    "rule",
    "selective_scan",
    "trace",
    "wrapped",
]

# Imported on first use, so that `load` and `--help` do not pay for torch.
_HOMES = {
    "assume": "graph.claims",
    "check": "api.functions",
    "export": "api.functions",
    "load": "runtime.loader",
    "marked": "graph.marks",
    "patch": "api.functions",
    "selective_scan": "scans.selective",
    "trace": "api.stock.tracing",
    "wrapped": "api.stock.wrapping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'patcher' has no attribute {name!r}")
    return getattr(import_module(f"patcher.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
