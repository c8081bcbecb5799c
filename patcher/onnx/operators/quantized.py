"""Quantised operators. Their integers are held in floats, which is exact up to 16,777,216."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.onnx.operators.convolution import CONVOLUTION, convolution
from patcher.onnx.operators.matrices import linear
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import is_known, onnx_dtype, torch_dtype


def _spread(numbers: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, to broadcast over `x`."""
    if block_size:
        return numbers.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if numbers.numel() == 1:
        return numbers.reshape(())
    return (
        numbers.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if numbers.ndim == 1 else numbers
    )


def centred(x: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    return x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear", no_effect=["output_dtype"])
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor:
    return centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


@reads(
    "QuantizeLinear", "com.microsoft.QuantizeLinear",
    no_effect=["saturate"], limits="to integers",
)  # fmt: skip
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    kind = ir.DataType(output_dtype or ir.DataType.UINT8) if zero is None else onnx_dtype(zero)
    if not kind.is_integer():
        raise Unsupported("it quantises to floats of 8 bits or fewer")
    codes = (x / _spread(scale, x, axis, block_size)).round()
    if zero is not None:
        codes = codes + _spread(zero.float(), x, axis, block_size)
    return codes.clamp(int(kind.min), int(kind.max)).to(torch_dtype(kind))


@reads("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = (high - low) / 255
    scale = scale + (scale == 0)
    zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


@reads("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    rows, columns = centred(a, a_zero, -2), centred(b, b_zero, -1)
    has_weights = is_known(b, b_zero) and b.ndim == 2
    return (linear(rows, columns.T) if has_weights else rows @ columns).round().int()


@reads("ConvInteger", **CONVOLUTION)
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int,
    **geometry: Any,
) -> Tensor:
    y = convolution(centred(x, x_zero), centred(weight, weight_zero, 0), group=group, **geometry)
    return y.round().int()
