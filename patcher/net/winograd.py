"""ncnn runs most 3x3 convolutions in Winograd's form, which is faster, and magnifies rounding."""

from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import FEATURE_MASK, NO_WINOGRAD


def may_use_winograd(layer: Layer) -> bool:
    if layer.kind != "Convolution" or layer.setting(FEATURE_MASK) & NO_WINOGRAD:
        return False
    kernel, dilation, stride = (
        (layer.setting(n, 1), layer.setting(n + 10, layer.setting(n, 1))) for n in (1, 2, 3)
    )
    return (kernel, dilation, stride) == ((3, 3), (1, 1), (1, 1))


def without_winograd(net: Net) -> Net:
    def change(layer: Layer) -> list[Layer]:
        if not may_use_winograd(layer):
            return [layer]
        mask = str(layer.setting(FEATURE_MASK) | NO_WINOGRAD)
        return [replace(layer, settings={**layer.settings, FEATURE_MASK: mask})]

    return net.rewritten(change)
