"""Float passes that give every product a form that can be quantised well."""

from patcher.net.attention import split_attention
from patcher.net.kinds import Shapes
from patcher.net.layers import Layer, linear_gemm
from patcher.net.linear import matrix_of
from patcher.net.net import Net, Step, chain
from patcher.net.precision import with_mask
from patcher.net.settings import ACTIVATION, ACTIVATION_VALUES, FEATURE_MASK, Gemm, Shape
from patcher.net.siblings import join_siblings
from patcher.net.weights import Weight

_ACTIVATIONS = {1: "ReLU", 2: "ReLU", 3: "Clip", 4: "Sigmoid", 5: "Mish", 6: "HardSwish"}


def ready_to_quantize(net: Net, shapes: Shapes) -> Net:
    """Only Gemm finds its input's range as it runs, and it is fast only with weights by row."""

    def change(layer: Layer) -> list[Layer]:
        if layer.kind == "InnerProduct":
            return _as_gemm(layer, shapes[layer.inputs[0]][1:])
        is_plain = layer.kind == "Gemm" and not layer.setting(Gemm.HAS_A)
        if is_plain and layer.setting(Gemm.HAS_B) and not layer.setting(Gemm.TRANSPOSES_B):
            matrix, *rest = layer.weights
            turned = Weight(
                lambda: matrix.values.reshape(layer.setting(Gemm.K), -1).T.ravel(), matrix.slot
            )
            return [layer.with_settings({Gemm.TRANSPOSES_B: 1}, weights=(turned, *rest))]
        return [layer]

    return join_siblings(net.rewritten(change).rewritten(split_attention))


def _as_gemm(layer: Layer, shape: tuple[int, ...]) -> list[Layer]:
    rows, depth = matrix_of(layer).shape
    is_flattened = len(shape) != 2 or shape[1] != depth
    after: list[Step] = [("Reshape", {Shape.W: -1})] if is_flattened else []
    if activation := layer.setting(ACTIVATION):
        values = layer.settings.get(ACTIVATION_VALUES, "0").split(",")[1:]
        after.append((_ACTIVATIONS[activation], dict(enumerate(values))))
    source = f"{layer.name}_row" if is_flattened else layer.inputs[0]
    result = f"{layer.name}_product" if after else layer.outputs[0]
    before: list[Step] = [("Reshape", {Shape.W: depth, Shape.H: 1})] if is_flattened else []
    gemm = linear_gemm(layer.name, source, result, rows, layer.weights, layer.origin)
    return [
        *chain("flat", layer.inputs[0], source, before, layer.origin),
        with_mask(gemm, mask) if (mask := layer.setting(FEATURE_MASK)) else gemm,
        *chain("after", result, layer.outputs[0], after, layer.origin),
    ]
