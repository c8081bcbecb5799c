"""Float passes that give every product a form that can be quantised well."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from patcher.net.attention import split_attention
from patcher.net.kinds import Shapes
from patcher.net.layers import Layer, linear_gemm
from patcher.net.linear import matrix_of
from patcher.net.net import Net, Step, chain
from patcher.net.quantizing.activations import Activations
from patcher.net.requantizing import CONVOLUTIONS
from patcher.net.weights import Weight

_ACTIVATION, _ACTIVATION_VALUES = 9, -23310  # settings of InnerProduct and of the convolutions
_ACTIVATIONS = {1: "ReLU", 2: "ReLU", 3: "Clip", 4: "Sigmoid", 5: "Mish", 6: "HardSwish"}
_KEEP_SCALE = 0, 1, 2  # activations for which f(a x) = a f(x)
_WIDEST_FACTOR = 16


def with_attention_apart(net: Net) -> Net:
    return net.rewritten(split_attention)


def with_gemms(net: Net, shapes: Shapes) -> Net:
    """Only Gemm finds its input's range as it runs, and it is fast only with weights by row."""

    def change(layer: Layer) -> list[Layer]:
        if layer.kind == "InnerProduct":
            return _as_gemm(layer, shapes[layer.inputs[0]][1:])
        if layer.kind == "Gemm" and layer.setting(5) and not (layer.setting(3) or layer.setting(4)):
            matrix, *rest = layer.weights
            turned = Weight(
                lambda: matrix.values.reshape(layer.setting(9), -1).T.ravel(), matrix.slot
            )
            return [replace(layer, settings={**layer.settings, 3: "1"}, weights=(turned, *rest))]
        return [layer]

    return net.rewritten(change)


def _as_gemm(layer: Layer, shape: tuple[int, ...]) -> list[Layer]:
    rows, depth = matrix_of(layer).shape
    is_flattened = len(shape) != 2 or shape[1] != depth
    after: list[Step] = [("Reshape", {0: -1})] if is_flattened else []
    if activation := layer.setting(_ACTIVATION):
        values = layer.settings.get(_ACTIVATION_VALUES, "0").split(",")[1:]
        after.append((_ACTIVATIONS[activation], dict(enumerate(values))))
    source = f"{layer.name}_row" if is_flattened else layer.inputs[0]
    result = f"{layer.name}_product" if after else layer.outputs[0]
    before: list[Step] = [("Reshape", {0: depth, 1: 1})] if is_flattened else []
    return [
        *chain("flat", layer.inputs[0], source, before, layer.origin),
        linear_gemm(layer.name, source, result, rows, layer.weights, layer.origin),
        *chain("after", result, layer.outputs[0], after, layer.origin),
    ]


def equalised(net: Net, seen: Mapping[str, Activations]) -> Net:
    """A convolution's input has one range for all channels. So the one before evens them out.

    A depthwise reader loses nothing by that. Any other shares the unevenness with its weights.
    """
    layers = {layer.name: layer for layer in net if layer.kind in CONVOLUTIONS and layer.weights}
    for name in [name for name in layers if name in seen]:
        reader, largest = layers[name], seen[name].largest
        before = net.writers[reader.inputs[0]].name
        writer = layers.get(before) if before in seen else None
        if (
            not writer
            or writer.setting(_ACTIVATION) not in _KEEP_SCALE
            or float(reader.settings.get(18, 0))
        ):
            continue
        groups = reader.setting(7, 1)
        kernels = matrix_of(reader).reshape(
            groups, reader.setting(0) // groups, largest.size // groups, -1
        )
        if groups < largest.size:
            largest = np.sqrt(largest / np.maximum(np.abs(kernels).max((1, 3)).ravel(), 1e-12))
        usual = np.median(largest[largest > 0]) if largest.any() else 1
        factors = np.where(largest > 0, usual / np.maximum(largest, 1e-30), 1)
        factors = factors.clip(1 / _WIDEST_FACTOR, _WIDEST_FACTOR).astype(np.float32)
        bias = (Weight.of(each.values * factors) for each in writer.weights[1:])
        scaled = Weight.of(matrix_of(writer) * factors[:, None], True)
        layers[writer.name] = replace(writer, weights=(scaled, *bias))
        unscaled = Weight.of(kernels / factors.reshape(groups, 1, -1, 1), True)
        layers[name] = replace(reader, weights=(unscaled, *reader.weights[1:]))
    return net.rewritten(lambda x: [layers.get(x.name, x) if x.kind in CONVOLUTIONS else x])
