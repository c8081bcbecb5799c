"""What a replayed graph passes around.

A value is a tensor, a list of tensors for ONNX's sequences, or `Sizes`: numbers that follow a
dynamic size, which must stay Python's so that they can shape tensors.
"""

from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, settle
from patcher.torch_private import without_modes

Sizes: TypeAlias = np.ndarray  # of Python's numbers, and PyTorch's symbolic ones

# PyTorch has few operators for these, so a wider type holds them.
_WIDER = {
    "UINT2": "uint8", "UINT4": "uint8", "INT2": "int8", "INT4": "int8",
    "UINT16": "int32", "UINT32": "int64", "UINT64": "int64",
}  # fmt: skip

_known = WeakIdKeyDictionary()  # with the type in the file, if it came from there


def known(x: Tensor, stored_as: ir.DataType | None = None) -> Tensor:
    _known.setdefault(x, stored_as)
    return x


def is_known(*values: Any) -> bool:
    """Whether each is absent, or a tensor that depends on no input."""
    return all(
        is_known(*x)
        if isinstance(x, list)
        else x is None or (isinstance(x, Tensor) and x in _known)
        for x in values
    )


def torch_dtype(onnx_type: int) -> torch.dtype:
    """Every float is float32, as in ncnn."""
    kind = ir.DataType(onnx_type)
    if kind.is_floating_point():
        return torch.float32
    if not (kind.is_integer() or kind is ir.DataType.BOOL):
        raise Unsupported(f"it has values of type {kind.name}, and ncnn has only real numbers")
    return getattr(torch, _WIDER.get(kind.name, kind.name.lower()))


def onnx_dtype(x: Tensor) -> ir.DataType:
    return _known.get(x) or ir.DataType.from_numpy(_numpy_dtype(x.dtype))


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def from_file(stored: ir.TensorProtocol) -> Tensor:
    array = stored.numpy().astype(_numpy_dtype(torch_dtype(stored.dtype)))
    with without_modes():
        return known(torch.from_numpy(array), None if array.dtype.kind == "f" else stored.dtype)


def from_numbers(numbers: Any) -> Tensor | Sizes:
    sizes = np.array(numbers, object)
    if not is_fixed(*sizes.flat):
        return sizes
    return known(
        as_tensor(np.array([_settled(n) for n in sizes.flat], object).reshape(sizes.shape))
    )


def _settled(number: Any) -> Any:
    if isinstance(number, torch.SymFloat):
        return float(settle(number))
    return settle(number) if isinstance(number, torch.SymInt) else number


def as_tensor(x: Any) -> Any:
    if not isinstance(x, Sizes):
        return x
    if any(isinstance(item, float | torch.SymFloat) for item in x.flat):
        return torch.tensor(x.tolist(), dtype=torch.float32)
    is_flags = x.size and all(isinstance(item, bool) for item in x.flat)
    return torch.tensor(x.tolist(), dtype=torch.bool if is_flags else torch.int64)


def as_list(x: Any) -> list[Any]:
    return x.reshape(-1).tolist() if isinstance(x, Tensor | Sizes) else list(x)


def as_number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor | Sizes) else x


def scalar_of(x: Tensor | None) -> Any:
    """The one number of a known tensor, which ncnn can hold as a layer's parameter. Else `x`."""
    return x.item() if x is not None and is_known(x) and x.numel() == 1 else x
