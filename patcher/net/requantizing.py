"""The pass that lets one int8 convolution hand int8 to the next, with no floats between."""

from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net

CONVOLUTIONS = "Convolution", "ConvolutionDepthWise"  # those that have an int8 form
INT8_TERM, _GIVES_INT8 = 8, 100
_INPUT_SCALE = 3  # among the weights


def join_int8_convolutions(net: Net) -> Net:
    def change(layer: Layer) -> list[Layer]:
        readers = net.readers_of(layer)
        if not (readers and _is_int8(layer) and _is_int8(readers[0])):
            return [layer]
        settings = {**layer.settings, INT8_TERM: str(layer.setting(INT8_TERM) + _GIVES_INT8)}
        weights = *layer.weights, readers[0].weights[_INPUT_SCALE]
        return [replace(layer, settings=settings, weights=weights)]

    return net.rewritten(change)


def _is_int8(layer: Layer) -> bool:
    return layer.kind in CONVOLUTIONS and bool(layer.setting(INT8_TERM))
