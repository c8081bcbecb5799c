"""The pass that makes a net round as it will on a phone, so that any CPU can predict its error."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from patcher.net.attention import spell_out_scores, split_attention
from patcher.net.kinds import (
    MOVE_VALUES,
    depth_of,
    is_convolution,
    is_product,
    scalar_of,
    value_inputs,
)
from patcher.net.layers import Layer
from patcher.net.net import Net, Step, chain, fed_through
from patcher.net.precision import FP32_SUMS, may_use_fp16, with_mask
from patcher.net.settings import ELTWISE_FACTORS, FEATURE_MASK, OPERATION, OUTPUTS, Cast, Scalar
from patcher.precision.winograd import may_use_winograd

_FP32, _FP16 = 1, 2
_ROUND: list[Step] = [
    ("Cast", {Cast.FROM: a, Cast.TO: b}) for a, b in ((_FP32, _FP16), (_FP16, _FP32))
]
_USUAL_DEPTH = 64  # of a product of two computed matrices: the width of an attention head
_FP32_LARGEST = 3.4e38  # stands in for an infinite scalar, which a .param cannot hold
_WORST_IN_A_TILE = 1.5  # over the mean: the error of a tile of 6 gathers at some of its places


def simulate_fp16(net: Net) -> Net:
    """Every blob keeps its name. Those that fp16 layers read or write are rounded."""
    # The softmax magnifies the error of a large score, so attention rounds at each of its steps.
    for expand in (split_attention, spell_out_scores):
        net = net.rewritten(partial(_expanded, expand))
    unmixed = _unmixed(net)

    def change(layer: Layer) -> list[Layer]:
        if not may_use_fp16(layer):
            return [layer]
        unrounded = [b for b in value_inputs(layer) if not may_use_fp16(net.writers[b])]
        *before, layer = fed_through(layer, unrounded, "fp16", *_ROUND)
        if layer.kind in MOVE_VALUES:
            return [*before, layer]
        raw = {blob: f"{blob}_raw" for blob in layer.outputs}
        gain = rounding_gain(layer, layer.name not in unmixed)
        after = [new for blob in raw for new in _rounding(layer, raw[blob], blob, gain)]
        return [*before, replace(_with_rounded_constants(layer), outputs=(*raw.values(),)), *after]

    return net.rewritten(change)


def _expanded(expand: Callable[[Layer], list[Layer]], layer: Layer) -> list[Layer]:
    parts, mask = expand(layer) if may_use_fp16(layer) else [layer], layer.setting(FEATURE_MASK)
    return [with_mask(part, mask) for part in parts] if mask else parts


def _with_rounded_constants(layer: Layer) -> Layer:
    if (scalar := scalar_of(layer)) is not None:
        with np.errstate(over="ignore"):
            rounded = np.clip(float(np.float16(scalar)), -_FP32_LARGEST, _FP32_LARGEST)
        layer = layer.with_settings({Scalar.VALUE: f"{rounded:e}"})
    return replace(layer, weights=tuple(weight.in_fp16() for weight in layer.weights))


def _winograd_gain(layer: Layer, is_mixed: bool) -> float:
    """ARM runs a wide 3x3 convolution in Winograd's form, whose transforms magnify rounding.

    It sums over the input channels between the transforms. The constants fit aarch64 ncnn's errors.
    """
    if not may_use_winograd(layer):
        return 0
    fewer, more = sorted((inputs := depth_of(layer) // 9, layer.setting(OUTPUTS)))
    if 16 <= more <= 128:  # ncnn then takes tiles of 6, and otherwise of 4
        return math.sqrt(2500 + 240 * inputs) * (1 if is_mixed else _WORST_IN_A_TILE)
    return math.sqrt(200 + 12.5 * inputs) if fewer >= 16 else 0


def rounding_gain(layer: Layer, is_mixed: bool = True) -> float:
    """A product also rounds each partial sum, so its error grows with the root of their number.

    A sum that starts at zero has half the result's power on average. A convolution's starts at its
    bias, which is as large as the result. Unless a later product mixes it, the worst place counts.
    """
    if not is_product(layer) or layer.setting(FEATURE_MASK) & FP32_SUMS:
        return 1
    roundings = (depth_of(layer) or _USUAL_DEPTH) / (1 if is_convolution(layer) else 2)
    return max(math.sqrt(roundings), _winograd_gain(layer, is_mixed), 1)


def _unmixed(net: Net) -> set[str]:
    """The layers whose results reach an output with no product on the way."""
    found = set[str]()
    for layer in reversed(net.layers):
        readers = net.readers_of(layer)
        is_last = len(readers) < len(layer.outputs)
        if is_last or any(x.name in found and not is_product(x) for x in readers):
            found.add(layer.name)
    return found


def _rounding(layer: Layer, raw: str, result: str, gain: float) -> list[Layer]:
    """The result's own rounding error, scaled up, stands in for that of a product's sums.

    It is as good as random, follows the result's size, and is zero where the sums are exact.
    """
    if gain == 1:
        return chain("round", raw, result, _ROUND, layer.origin)
    plain, other, rounded, noisy = (f"{raw}_{part}" for part in "abcd")
    weighted_sum = {OPERATION: "1", ELTWISE_FACTORS: f"2,{1 - gain:e},{gain:e}"}
    return [
        Layer("Split", plain, (raw,), (plain, other)),
        *chain("round", other, rounded, _ROUND, layer.origin),
        Layer("Eltwise", noisy, (plain, rounded), (noisy,), weighted_sum),
        *chain("round", noisy, result, _ROUND, layer.origin),
    ]
