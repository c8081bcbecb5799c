"""What ships with a user's program. Installed by itself, it is `patcher_runtime`."""

from typing import Any

from .errors import PatcherError, UsageError

__all__ = ["PatcherError", "UsageError", "load"]


def __getattr__(name: str) -> Any:
    """ncnn is imported on first use, so that `--help` does not wait for it."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .loader import load

    return load
