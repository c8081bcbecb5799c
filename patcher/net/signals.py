"""The pass that runs 1-D convolutions as 2-D ones of one row, for which ncnn has tuned kernels.

A wide convolution is then twice as fast, and a transposed one over ten times.
"""

from dataclasses import replace

from patcher.net.kinds import is_convolution
from patcher.net.layers import Layer
from patcher.net.net import Net, chain, fed_through
from patcher.net.settings import OUTPUTS, Conv, Shape

_FEW_OUTPUTS = 16  # for which the plain 1-D layer is faster
_ONE_ROW = {
    **dict.fromkeys((Conv.KERNEL_H, Conv.DILATION_H, Conv.STRIDE_H), 1),
    **dict.fromkeys((Conv.PAD_TOP, Conv.PAD_BOTTOM), 0),
}


def convolve_signals_as_rows(net: Net) -> Net:
    return net.rewritten(_as_a_row)


def _as_a_row(layer: Layer) -> list[Layer]:
    if not (is_convolution(layer) and layer.kind.endswith("1D") and layer.weights):
        return [layer]
    outputs, taps = layer.setting(OUTPUTS), layer.setting(Conv.KERNEL_W)
    inputs = layer.setting(Conv.WEIGHT_COUNT) * layer.setting(Conv.GROUPS, 1) // (outputs * taps)
    is_narrow = layer.kind == "Convolution1D" and outputs <= _FEW_OUTPUTS
    if is_narrow or layer.setting(Conv.PAD_LEFT) < 0:  # which asks for padding on both axes
        return [layer]
    (result,), row = layer.outputs, f"{layer.outputs[0]}_row"
    flat = replace(layer, kind=layer.kind.removesuffix("1D"), outputs=(row,))
    no_more_rows = {Conv.MORE_ROWS_IF_TRANSPOSED: 0} if flat.kind.startswith("De") else {}
    lifted = "Reshape", {Shape.W: -1, Shape.H: 1, Shape.C: inputs}
    lowered = "Reshape", {Shape.W: -1, Shape.H: outputs}
    return [
        *fed_through(flat.with_settings(_ONE_ROW | no_more_rows), layer.inputs, "plane", lifted),
        *chain("signal", row, result, [lowered], layer.origin),
    ]
