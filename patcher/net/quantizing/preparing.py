"""Float passes that give every product a form that can be quantised well."""

from dataclasses import replace

from patcher.net.attention import split_attention
from patcher.net.kinds import Shapes
from patcher.net.layers import Layer, linear_gemm
from patcher.net.linear import matrix_of
from patcher.net.net import Net, Step, chain
from patcher.net.weights import Weight

_ACTIVATION, _ACTIVATION_VALUES = 9, -23310  # settings of InnerProduct and of the convolutions
_ACTIVATIONS = {1: "ReLU", 2: "ReLU", 3: "Clip", 4: "Sigmoid", 5: "Mish", 6: "HardSwish"}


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
