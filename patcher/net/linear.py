"""Linear layers, which ncnn has in two forms."""

from dataclasses import replace

import numpy as np

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import FEATURE_MASK, FP32_SUMS
from patcher.net.weights import Weight

# Gemm's settings where it is `x @ weight.T + bias`, each with its default.
_PLAIN = {2: (0, 0), 3: (1, 0), 4: (0, 0), 5: (1, 0), 6: (1, 0), 11: (0, 0), 14: (0, 0)}
_ADDEND, _NO_BIAS, _BIAS_BY_COLUMN = 10, -1, 4


def is_linear_gemm(layer: Layer) -> bool:
    return (
        layer.kind == "Gemm"
        and all(layer.setting(n, default) == wanted for n, (wanted, default) in _PLAIN.items())
        and all(float(layer.settings.get(factor, 1)) == 1 for factor in (0, 1))
        and layer.setting(_ADDEND) in (_NO_BIAS, _BIAS_BY_COLUMN)
    )


def matrix_of(layer: Layer) -> np.ndarray:
    """Of a linear Gemm, an InnerProduct or a convolution, with a row for each output."""
    return layer.weights[0].values.reshape(layer.setting(8 if layer.kind == "Gemm" else 0), -1)


def as_inner_products(net: Net) -> Net:
    """For one row at a time InnerProduct is faster, and on x86 only it keeps weights in fp16.

    Its time then goes into reading the weights, so summing in fp32 costs little.
    """

    def change(layer: Layer) -> list[Layer]:
        if not is_linear_gemm(layer):
            return [layer]
        matrix, *bias = layer.weights
        settings = {0: layer.settings[8], 1: str(len(bias)), 2: str(matrix.slot.count)}
        settings[FEATURE_MASK] = str(FP32_SUMS)
        weights = matrix, *(Weight.of(each.values) for each in bias)
        return [replace(layer, kind="InnerProduct", settings=settings, weights=weights)]

    return net.rewritten(change)
