"""ncnn runs most 3x3 convolutions in Winograd's form, which is faster, and magnifies rounding."""

from patcher.net.kinds import window_of
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import NO_WINOGRAD, with_mask
from patcher.net.settings import FEATURE_MASK


def may_use_winograd(layer: Layer) -> bool:
    is_allowed = layer.kind == "Convolution" and not layer.setting(FEATURE_MASK) & NO_WINOGRAD
    return is_allowed and window_of(layer) == [(3, 3), (1, 1), (1, 1)]


def without_winograd(net: Net) -> Net:
    return net.rewritten(lambda x: [with_mask(x, NO_WINOGRAD) if may_use_winograd(x) else x])
