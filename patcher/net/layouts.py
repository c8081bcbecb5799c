"""The arrays that each kind of layer reads from the .bin, which has no index of its own."""

import math
from collections.abc import Callable

from patcher.net.layers import Layer
from patcher.net.settings import (
    OUTPUTS,
    Attention,
    Conv,
    Embed,
    Gemm,
    InnerProduct,
    Recurrent,
    Shape,
)
from patcher.net.weights import Slot

Layout = Callable[[Layer], list[Slot]]


def slots_of(layer: Layer) -> list[Slot]:
    layout = LAYOUTS.get(layer.kind)
    return [slot for slot in layout(layer) if slot.count > 0] if layout else []


def _kernel(size: int, has_bias: int, is_dynamic: int | None = None) -> Layout:
    def layout(layer: Layer) -> list[Slot]:
        if is_dynamic is not None and layer.setting(is_dynamic):
            return []
        bias = layer.setting(OUTPUTS) if layer.setting(has_bias) else 0
        return [Slot(layer.setting(size), is_tagged=True), Slot(bias)]

    return layout


def _vectors(count: int, size: int, is_present: int | None = None) -> Layout:
    def layout(layer: Layer) -> list[Slot]:
        if is_present is not None and not layer.setting(is_present, 1):
            return []
        return [Slot(layer.setting(size))] * count

    return layout


def _recurrent(gates: int, biases: int) -> Layout:
    def layout(layer: Layer) -> list[Slot]:
        width = layer.setting(OUTPUTS)
        directions = 2 if layer.setting(Recurrent.DIRECTION) == 2 else 1
        hidden = layer.setting(
            Recurrent.HIDDEN, width
        )  # only an LSTM with a projection has its own
        projection = hidden * width if hidden != width else 0
        rest = biases * hidden, gates * hidden * width, projection
        counts = layer.setting(Recurrent.WEIGHT_COUNT), *(count * directions for count in rest)
        return [Slot(count, is_tagged=True) for count in counts]

    return layout


def _gemm(layer: Layer) -> list[Slot]:
    m, n, k = (layer.setting(number) for number in (Gemm.M, Gemm.N, Gemm.K))
    addend = {-1: 0, 0: 1, 1: m, 2: m, 3: m * n, 4: n}[layer.setting(Gemm.C_FORM)]
    counts = {Gemm.HAS_A: m * k, Gemm.HAS_B: n * k, Gemm.HAS_C: addend}
    return [Slot(count, is_tagged=True) for flag, count in counts.items() if layer.setting(flag)]


def _attention(layer: Layer) -> list[Slot]:
    queries = layer.setting(Attention.WEIGHT_COUNT) // (width := layer.setting(Attention.WIDTH))
    keys, values = (layer.setting(n, width) for n in (Attention.KEY_WIDTH, Attention.VALUE_WIDTH))
    matrices = (width, queries), (width, keys), (width, values), (queries, width)
    return [
        slot
        for rows, columns in matrices
        for slot in (Slot(rows * columns, is_tagged=True), Slot(rows))
    ]


def _memory_data(layer: Layer) -> list[Slot]:
    sizes = [
        size for number in (Shape.W, Shape.H, Shape.D, Shape.C) if (size := layer.setting(number))
    ]
    return [Slot(math.prod(sizes), is_tagged=not layer.setting(Shape.IS_RAW, 1))] if sizes else []


def _scale(size: int, has_bias: int) -> Layout:
    return lambda layer: [Slot(layer.setting(size))] * (2 if layer.setting(has_bias) else 1)


_CONVOLUTION = Conv.WEIGHT_COUNT, Conv.HAS_BIAS
LAYOUTS: dict[str, Layout] = {
    **{
        f"{name}{grouping}{rank}": _kernel(*_CONVOLUTION, None if rank == "3D" else is_dynamic)
        for name, is_dynamic in (
            ("Convolution", Conv.DYNAMIC_WEIGHTS),
            ("Deconvolution", Conv.DYNAMIC_WEIGHTS_IF_TRANSPOSED),
        )
        for grouping in ("", "DepthWise")
        for rank in ("1D", "", "3D")
    },
    "BatchNorm": _vectors(4, size=0),
    "Bias": _vectors(1, size=0),
    "DeformableConv2D": _kernel(*_CONVOLUTION),
    "Embed": _kernel(Embed.WEIGHT_COUNT, Embed.HAS_BIAS),
    "GRU": _recurrent(gates=3, biases=4),
    "Gemm": _gemm,
    "GroupNorm": _vectors(2, size=1, is_present=3),
    "InnerProduct": _kernel(InnerProduct.WEIGHT_COUNT, InnerProduct.HAS_BIAS),
    "InstanceNorm": _vectors(2, size=0, is_present=2),
    "LSTM": _recurrent(gates=4, biases=4),
    "LayerNorm": _vectors(2, size=0, is_present=2),
    "MemoryData": _memory_data,
    "MultiHeadAttention": _attention,
    "Normalize": _vectors(1, size=3),
    "PReLU": _vectors(1, size=0),
    "Padding": _vectors(1, size=6),
    "RMSNorm": _vectors(1, size=0, is_present=2),
    "RNN": _recurrent(gates=1, biases=1),
    "Scale": _scale(size=0, has_bias=1),
}
