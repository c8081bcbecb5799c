"""What passes need to know about the kinds of layer."""

import math
from collections.abc import Mapping
from enum import IntEnum

from patcher.net.layers import Layer

Shapes = Mapping[str, tuple[int, ...]]  # by blob, with the batch first


class Binary(IntEnum):
    __str__ = int.__repr__  # as from Python 3.11 on

    ADD, SUB, MUL, DIV, MAX = range(5)


class Unary(IntEnum):
    NEG, FLOOR, CEIL, EXP, TANH, ROUND, TRUNC, SIGN = 1, 2, 3, 7, 16, 18, 19, 20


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
    has_scalar = layer.kind == "BinaryOp" and layer.setting(1)
    return float(layer.settings.get(2, 0)) if has_scalar else None


def depth_of(layer: Layer) -> int:
    """How many terms a product sums for each result. 0 where only the shapes would tell."""
    if is_convolution(layer):
        return layer.setting(6) // max(layer.setting(0), 1)
    if layer.kind == "InnerProduct":
        return layer.setting(2) // layer.setting(0)
    if layer.kind == "Gemm":
        return layer.setting(9)
    return layer.setting(0) if layer.kind == "MultiHeadAttention" else 0


def multiply_adds(layer: Layer, shapes: Shapes) -> int:
    if not is_product(layer):
        return 0
    first, result = shapes[layer.inputs[0]], math.prod(shapes[layer.outputs[0]])
    second = shapes[layer.inputs[1]] if len(layer.inputs) > 1 else first
    rows, stored = math.prod(first[:-1]), sum(weight.slot.count for weight in layer.weights)
    if layer.kind in _RECURRENT:
        return rows * stored
    if layer.kind == "MultiHeadAttention":
        return rows * (stored + 2 * second[-2] * layer.setting(0))
    if layer.kind == "SDPA":
        return (math.prod(first) + result) * second[-2]
    if layer.kind.startswith("Deconvolution") and layer.weights:
        return first[0] * math.prod(first[2:]) * layer.weights[0].slot.count
    if is_convolution(layer) and not layer.weights:
        return result * math.prod(second[2:])
    return result * (depth_of(layer) or first[-1])
