"""The pass that lets one int8 convolution hand int8 to the next, with no floats between."""

import numpy as np

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.settings import ACTIVATION, OUTPUTS, Activation, Conv
from patcher.net.weights import Weight

CONVOLUTIONS = "Convolution", "ConvolutionDepthWise"  # those that have an int8 form
_GIVES_INT8 = 100
_LEVELLED = "_levelled"
_INPUT_SCALE = 3  # among the weights


def join_int8_convolutions(net: Net) -> Net:
    net = _with_levellers_folded(net)

    def change(layer: Layer) -> list[Layer]:
        readers = net.readers_of(layer)
        if not (readers and is_int8(layer) and is_int8(readers[0])):
            return [layer]
        weights = *layer.weights, readers[0].weights[_INPUT_SCALE]
        return [
            layer.with_settings(
                {Conv.INT8: layer.setting(Conv.INT8) + _GIVES_INT8}, weights=weights
            )
        ]

    return net.rewritten(change)


def leveller(reader: Layer, factors: np.ndarray, offsets: np.ndarray) -> Layer:
    """`x * factors + offsets`, in front of an int8 convolution."""
    name, count = reader.name + _LEVELLED, factors.size
    vectors = factors, np.zeros(count), np.ones(count), offsets
    weights = tuple(Weight.of(each.astype(np.float32)) for each in vectors)
    return Layer(
        "BatchNorm", name, reader.inputs, (name,), {OUTPUTS: str(count)}, weights, reader.origin
    )


def is_foldable(writer: Layer) -> bool:
    """Whether this convolution can do the work of a leveller after it."""
    has_own_scales = writer.kind == "Convolution" or writer.setting(
        Conv.GROUPS, 1
    ) == writer.setting(OUTPUTS)
    return has_own_scales and writer.setting(ACTIVATION) in (
        Activation.NONE,
        Activation.RELU,
        Activation.LEAKY_RELU,
    )


def _with_levellers_folded(net: Net) -> Net:
    """`middle - relu(y)` is `middle - y`, once the reader's levels have cut it off."""
    folded: set[str] = set()

    def change(layer: Layer) -> list[Layer]:
        if layer.name in folded:
            return []
        after = next(iter(net.readers_of(layer)), layer)
        if not (is_int8(layer) and is_foldable(layer) and after.name.endswith(_LEVELLED)):
            return [layer]
        factors, _, _, middle = (weight.values for weight in after.weights)
        if middle.any() and layer.setting(ACTIVATION) == Activation.LEAKY_RELU:
            return [layer]
        folded.add(after.name)
        whole, bias, scales, *rest = layer.weights
        weights = (
            Weight.of(-whole.values, True) if middle.any() else whole,
            Weight.of(bias.values * factors + middle),
            Weight.of(scales.values / np.abs(factors)),
        )
        settings = {ACTIVATION: Activation.NONE} if middle.any() else {}
        return [layer.with_settings(settings, outputs=after.outputs, weights=(*weights, *rest))]

    return net.rewritten(change)


def is_int8(layer: Layer) -> bool:
    return layer.kind in CONVOLUTIONS and bool(layer.setting(Conv.INT8))
