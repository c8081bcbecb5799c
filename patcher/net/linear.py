"""Linear layers, which ncnn has in two forms."""

from dataclasses import replace

import numpy as np

from patcher.net.layers import BIAS_BY_COLUMN, NO_BIAS, Layer, as_written
from patcher.net.net import Net
from patcher.net.precision import FP32_SUMS
from patcher.net.settings import FEATURE_MASK, OUTPUTS, Gemm, InnerProduct
from patcher.net.weights import Weight

# Gemm's switches where it is `x @ weight.T + bias`.
_ON = Gemm.TRANSPOSES_B, Gemm.HAS_B, Gemm.HAS_C
_OFF = Gemm.TRANSPOSES_A, Gemm.HAS_A, Gemm.OUTPUT_HAS_CHANNELS, Gemm.TRANSPOSES_OUTPUT


def is_linear_gemm(layer: Layer) -> bool:
    return (
        layer.kind == "Gemm"
        and all(layer.setting(n) == (n in _ON) for n in _ON + _OFF)
        and all(float(layer.settings.get(factor, 1)) == 1 for factor in (Gemm.ALPHA, Gemm.BETA))
        and layer.setting(Gemm.C_FORM) in (NO_BIAS, BIAS_BY_COLUMN)
    )


def matrix_of(layer: Layer) -> np.ndarray:
    """Of a linear Gemm, an InnerProduct or a convolution, with a row for each output."""
    return layer.weights[0].values.reshape(
        layer.setting(Gemm.N if layer.kind == "Gemm" else OUTPUTS), -1
    )


def as_inner_products(net: Net) -> Net:
    """For one row at a time InnerProduct is faster, and on x86 only it keeps weights in fp16.

    Its time then goes into reading the weights, so summing in fp32 costs little.
    """

    def change(layer: Layer) -> list[Layer]:
        if not is_linear_gemm(layer):
            return [layer]
        matrix, *bias = layer.weights
        settings = as_written({
            OUTPUTS: layer.setting(Gemm.N), InnerProduct.HAS_BIAS: len(bias),
            InnerProduct.WEIGHT_COUNT: matrix.slot.count, FEATURE_MASK: FP32_SUMS,
        })  # fmt: skip
        weights = matrix, *(Weight.of(each.values) for each in bias)
        return [replace(layer, kind="InnerProduct", settings=settings, weights=weights)]

    return net.rewritten(change)
