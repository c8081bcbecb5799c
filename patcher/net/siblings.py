"""Joins linear layers that read the same blob, such as attention's three projections.

In int8 each linear layer measures and rounds its input, and has small layers on both sides. One
wide layer pays for all that once.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patcher.net.layers import Layer, as_written, linear_gemm
from patcher.net.linear import is_linear_gemm, matrix_of
from patcher.net.net import Net
from patcher.net.precision import with_mask
from patcher.net.settings import FEATURE_MASK, Gemm, Slice
from patcher.net.weights import Slot, Weight

_MOST_JOINED = 3  # more are experts, of which the runtime runs only some
_WIDEST_RATIO = 8  # a router must stay exact, and a head may share its weights with a table


def join_siblings(net: Net) -> Net:
    groups = {x.name: each for x in net if _are_siblings(x, each := net.readers_of(x))}
    joined = {layer.name for each in groups.values() for layer in each}

    def change(layer: Layer) -> list[Layer]:
        if layer.name in groups:
            return _as_one(layer.inputs[0], groups[layer.name])
        return [] if layer.name in joined else [layer]

    return net.rewritten(change)


def _are_siblings(split: Layer, readers: Sequence[Layer]) -> bool:
    if split.kind != "Split" or not 2 <= len(readers) == len(split.outputs) <= _MOST_JOINED:
        return False
    widths = [x.setting(Gemm.N) for x in readers]
    masks = {x.setting(FEATURE_MASK) for x in readers}
    are_alike = all(map(is_linear_gemm, readers)) and len(masks) == 1
    return are_alike and max(widths) <= _WIDEST_RATIO * min(widths)


def _as_one(source: str, layers: Sequence[Layer]) -> list[Layer]:
    first, widths = layers[0], [x.setting(Gemm.N) for x in layers]
    slot = Slot(sum(widths) * first.setting(Gemm.K), True)
    weights = [Weight(lambda: np.concatenate([*map(matrix_of, layers)]).ravel(), slot)]
    if any(x.weights[1:] for x in layers):
        biases = (
            x.weights[1].values if x.weights[1:] else np.zeros(n, np.float32)
            for x, n in zip(layers, widths, strict=True)
        )
        weights.append(Weight.of(np.concatenate([*biases])))
    name = f"{first.name}_joined"
    whole = linear_gemm(name, source, name, sum(widths), weights, first.origin)
    whole = with_mask(whole, mask) if (mask := first.setting(FEATURE_MASK)) else whole
    sizes = ",".join(map(str, [len(widths), *widths]))
    parts = Layer("Slice", f"{name}_parts", (name,), tuple(x.outputs[0] for x in layers))
    return [whole, replace(parts, settings=as_written({Slice.SIZES: sizes, Slice.AXIS: -1}))]
