"""Model files. The kind is found from the content, and no pickle is run to find it."""

import io
import os
import pickle
import warnings
import zipfile
import zlib
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import torch

from patcher.errors import UsageError, summarize
from patcher.plugins import MODULE_PATCHES, load_plugins
from patcher.sources.inputshape import InputShape
from patcher.sources.source import Source
from patcher.sources.structure import Structure, tensors_in
from patcher.torch_private import load_trace

_ONNX_START = b"\x08"  # the tag of `ir_version`
_NEEDS_CODE = (
    "which has no graph to convert; pass file.py:name for a function that builds the model and "
    "loads it, or a file from torch.jit.trace or torch.export.save"
)
_STORAGE_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


def is_onnx_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(9)
        return start[:1] == _ONNX_START and start[8:] != b"{"  # which safetensors has there
    return False


def load_torch_file(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        members = _members(path) if start.startswith(b"PK") else {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if "constants.pkl" not in members and "archive_format" not in members:
        raise UsageError(f"{path} is {_describe(start, members)}")
    _declare_operators(path)
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # TorchScript is deprecated
            if "archive_format" in members:
                return Source(_load_exported(file, members), path.stem, path)
            module = load_trace(file, map_location="cpu")
    except Exception as error:
        hint = (
            "; for a custom operator, give customop=LIBRARY"
            if "Unknown builtin" in str(error)
            else ""
        )
        raise UsageError(f"torch cannot load {path} ({summarize(error)}){hint}") from error
    traced = _traced_inputs(path, members)
    shapes = [
        InputShape(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors_in(traced)
    ]
    return Source(module, path.stem, path, traced_shapes=shapes or None, form=Structure(traced))


def _load_exported(file: BinaryIO, members: dict[str, str]) -> Any:
    """Left to itself, torch unpickles whatever a .pt2 holds besides tensors."""
    if any("opaque_obj" in name or "aotinductor/" in name for name in members):
        raise ValueError("it holds pickled objects or compiled code, which are not run")
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        return torch.export.load(file)


def _members(path: Path) -> dict[str, str]:
    """Full names, by the names below the archive's one top folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2]: name for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is cut off or damaged; copy or download it again") from None


def _declare_operators(path: Path) -> None:
    """A file may call a compiled operator that is not installed, and that a patch replaces."""
    load_plugins()
    with zipfile.ZipFile(path) as archive:
        graphs = [name for name in archive.namelist() if name.endswith((".py", ".json"))]
        try:
            code = b"".join(map(archive.read, graphs))
        except (zipfile.BadZipFile, zlib.error):
            raise UsageError(f"{path} is damaged; copy or download it again") from None
    if b"ops.torchvision." in code:
        with suppress(ImportError):
            import_module("torchvision")  # which declares them
    for target in MODULE_PATCHES.by_target:
        name, has_schema, schema = target.partition("(")
        namespace, _, operator = name.partition("::")
        is_called = has_schema and f"ops.{namespace}.{operator}".encode() in code
        if is_called and not hasattr(getattr(torch.ops, namespace), operator):
            torch.library.define(name, f"({schema}")


def _describe(start: bytes, members: dict[str, str]) -> str:
    if not start:
        return "empty"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the file itself with `git lfs pull`"
    if "data.pkl" in members or start[:1] == pickle.PROTO:
        return f"a state_dict, checkpoint or pickled module from torch.save, {_NEEDS_CODE}"
    if start[8:9] == b"{":
        return f"a safetensors file, {_NEEDS_CODE}"
    return "not a TorchScript, .pt2 or ONNX file"


def _traced_inputs(path: Path, members: dict[str, str]) -> tuple[Any, ...]:
    """A trace keeps the form, shapes and dtypes of its example, without the values."""
    if "traced_inputs.pkl" not in members:
        return ()
    with zipfile.ZipFile(path) as archive:
        content = archive.read(members["traced_inputs.pkl"])
    try:
        return tuple(_ShapeReader(io.BytesIO(content)).load()["forward"])
    except Exception:  # the shapes are a convenience, and inputshape can replace them
        return ()


class _ShapeReader(pickle.Unpickler):
    """Imports nothing: each name in the pickle is answered with a harmless stand-in."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, offset, sizes, *rest: torch.empty(
                sizes, dtype=dtype, device="meta"
            )
        if name.endswith("Storage"):
            return getattr(torch, _STORAGE_DTYPES[name.removesuffix("Storage")])
        return lambda value=None, *rest: value

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]
