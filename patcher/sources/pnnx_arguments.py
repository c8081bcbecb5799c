"""pnnx's own arguments, other than the shapes and the file names."""

from collections.abc import Sequence
from typing import Any

import torch

from patcher.errors import UsageError, summarize
from patcher.report.findings import Finding
from patcher.sources.inputshape import InputShape, SizeLimits, parse_dtype


def apply_pnnx_settings(
    device: str | None, customop: Sequence[str], moduleop: Sequence[str], optlevel: int | None
) -> list[Finding]:
    """Loads the operator libraries, and says which settings can have no effect."""
    try:
        is_on_cpu = torch.device("cuda" if device == "gpu" else device or "cpu").type == "cpu"
    except (RuntimeError, TypeError):
        raise UsageError(f"device must be cpu, gpu or one of torch's, not {device!r}") from None
    if optlevel not in (None, 0, 1, 2):
        raise UsageError(f"optlevel must be 0, 1 or 2, not {optlevel!r}")
    for library in customop:
        try:
            torch.ops.load_library(library)
        except OSError as error:
            raise UsageError(f"cannot load customop {library}: {summarize(error)}") from error
    ignored = {
        "device": not is_on_cpu and "the model is converted on the CPU",
        "moduleop": bool(moduleop) and "a module kept whole is a layer that stock ncnn lacks",
        "optlevel": optlevel in (0, 1) and "pnnx makes ncnn layers of the graph only at level 2",
    }
    return [
        Finding("argument-ignored", f"{name} has no effect", "warning", why=why)
        for name, why in ignored.items()
        if why
    ]


def shapes_from_lists(
    shapes: Sequence[Any] | None, dtypes: str | Sequence[str] | None
) -> list[InputShape] | None:
    """From `pnnx.export`'s `input_shapes` and `input_types`."""
    if not shapes:
        return None
    shapes = shapes if isinstance(shapes[0], Sequence) else [shapes]
    listed = [dtypes] * len(shapes) if dtypes is None or isinstance(dtypes, str) else dtypes
    if len(listed) != len(shapes):
        raise UsageError(f"there are {len(shapes)} input shapes and {len(listed)} input types")
    parsed = [
        InputShape(
            tuple(None if size == -1 else size for size in shape), dtype and parse_dtype(dtype)
        )
        for shape, dtype in zip(shapes, listed, strict=True)
    ]
    for shape in parsed:
        SizeLimits().check(shape)
    return parsed
