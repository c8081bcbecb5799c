"""What passes need to know about the kinds of layer."""

import math
from collections.abc import Mapping
from enum import IntEnum

from patcher.net.layers import Layer
from patcher.net.settings import OPERATION, OUTPUTS, Attention, Conv, Gemm, InnerProduct, Scalar

Shapes = Mapping[str, tuple[int, ...]]  # by blob, with the batch first


class Binary(IntEnum):
    ADD, SUB, MUL, DIV, MAX = range(5)


class Unary(IntEnum):
    NEG, FLOOR, CEIL, EXP, SIN, COS, TANH, ROUND, TRUNC, SIGN = 1, 2, 3, 7, 9, 10, 16, 18, 19, 20


MOVE_VALUES = frozenset({
    "Concat", "CopyTo", "Crop", "ExpandDims", "Flatten", "Flip", "Noop", "Permute", "PixelShuffle",
    "Reorg", "Reshape", "ShuffleChannel", "Slice", "Split", "Squeeze", "Tile",
})  # fmt: skip
SOURCES = frozenset({"Input", "MemoryData"})

_READ_SIZES = {"Crop", "Interp", "Reshape"}  # off every input but the first
_RECURRENT = {"GRU", "LSTM", "RNN"}
_MATRICES = {"Einsum", "Gemm", "InnerProduct", "MatMul", "MultiHeadAttention", "SDPA"}


def is_convolution(layer: Layer) -> bool:
    return layer.kind.startswith(("Convolution", "Deconvolution", "DeformableConv"))


def is_product(layer: Layer) -> bool:
    """These layers do nearly all of a net's arithmetic."""
    return is_convolution(layer) or layer.kind in _MATRICES or layer.kind in _RECURRENT


def value_inputs(layer: Layer) -> tuple[str, ...]:
    """The inputs whose values matter, and not only their sizes."""
    return layer.inputs[:1] if layer.kind in _READ_SIZES else layer.inputs


def scalar_of(layer: Layer) -> float | None:
    """The second operand of a BinaryOp that has it as a setting."""
    has_scalar = layer.kind == "BinaryOp" and layer.setting(Scalar.IS_GIVEN)
    return float(layer.settings.get(Scalar.VALUE, 0)) if has_scalar else None


def with_scalar(operation: Binary, value: float) -> dict[int, object]:
    """The settings of such a BinaryOp."""
    return {OPERATION: operation, Scalar.IS_GIVEN: 1, Scalar.VALUE: value}


def window_of(layer: Layer) -> list[tuple[int, int]]:
    """A 2-D convolution's kernel, dilation and stride, each as its width and its height."""
    across = Conv.KERNEL_W, Conv.DILATION_W, Conv.STRIDE_W
    pairs = zip(across, (Conv.KERNEL_H, Conv.DILATION_H, Conv.STRIDE_H), strict=True)
    return [(width := layer.setting(w, 1), layer.setting(h, width)) for w, h in pairs]


def depth_of(layer: Layer) -> int:
    """How many terms a product sums for each result. 0 where only the shapes would tell."""
    if is_convolution(layer):
        return layer.setting(Conv.WEIGHT_COUNT) // max(layer.setting(OUTPUTS), 1)
    if layer.kind == "InnerProduct":
        return layer.setting(InnerProduct.WEIGHT_COUNT) // layer.setting(OUTPUTS)
    if layer.kind == "Gemm":
        return layer.setting(Gemm.K)
    return layer.setting(Attention.WIDTH) if layer.kind == "MultiHeadAttention" else 0


def multiply_adds(layer: Layer, shapes: Shapes) -> int:
    if not is_product(layer):
        return 0
    first, result = shapes[layer.inputs[0]], math.prod(shapes[layer.outputs[0]])
    second = shapes[layer.inputs[1]] if len(layer.inputs) > 1 else first
    rows, stored = math.prod(first[:-1]), sum(weight.slot.count for weight in layer.weights)
    if layer.kind in _RECURRENT:
        return rows * stored
    if layer.kind == "MultiHeadAttention":
        return rows * (stored + 2 * second[-2] * layer.setting(Attention.WIDTH))
    if layer.kind == "SDPA":
        return (math.prod(first) + result) * second[-2]
    if layer.kind.startswith("Deconvolution") and layer.weights:
        return first[0] * math.prod(first[2:]) * layer.weights[0].slot.count
    if is_convolution(layer) and not layer.weights:
        return result * math.prod(second[2:])
    return result * (depth_of(layer) or first[-1])
