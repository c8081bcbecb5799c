"""The one decision on how each layer stores its weights and computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from patcher.net.kinds import SOURCES, Shapes, multiply_adds
from patcher.net.layers import Layer
from patcher.net.masks import floor_masks
from patcher.net.net import Net, fed_through
from patcher.net.weights import Weight

FEATURE_MASK = 31
_NO_VULKAN = 16
# No fp16, no bf16 and no Vulkan: on a GPU, ncnn never converts between two layers.
_FP32_ON_THE_CPU = 1 | 2 | 4 | _NO_VULKAN
# ncnn does not convert for a masked layer either. It does for an unmasked one that has no fp16
# form, and a Tile with no settings is such a layer that does nothing else.
_CAST = "Tile", {FEATURE_MASK: _NO_VULKAN}


@dataclass(frozen=True)
class Reason:
    """Why a layer stays in fp32."""

    text: str
    is_unusual: bool = False  # the model has a value that fp16 cannot hold
    is_measured: bool = False  # a run failed without it


@dataclass(frozen=True)
class Precision:
    fp16_weights: bool
    in_fp32: Mapping[str, Reason] = field(default_factory=dict)  # by layer

    def keeping(self, layers: Mapping[str, Reason]) -> "Precision":
        return replace(self, in_fp32={**layers, **self.in_fp32})

    def applied_to(self, net: Net) -> Net:
        net = floor_masks(net, self.in_fp32)
        masked = _with_feeders(net, set(self.in_fp32))

        def change(layer: Layer) -> list[Layer]:
            if layer.name not in masked:
                weights = tuple(w.in_fp16() if self.fp16_weights else w for w in layer.weights)
                return [replace(layer, weights=weights)]
            if layer.kind == "Embed":  # it has only an fp32 form
                return [layer]
            layer = replace(layer, settings={**layer.settings, FEATURE_MASK: str(_FP32_ON_THE_CPU)})
            borders = [blob for blob in layer.inputs if not _is_fp32(net.writers[blob], masked)]
            return fed_through(layer, borders, "fp32", _CAST)

        return net.rewritten(change)

    def fp16_share(self, net: Net, shapes: Shapes) -> float:
        """Of the multiply-adds."""
        work = {layer.name: multiply_adds(layer, shapes) for layer in net}
        return 1 - sum(work[name] for name in self.in_fp32) / max(sum(work.values()), 1)


def constant_in_fp32(name: str, values: np.ndarray) -> Layer:
    settings = {0: str(values.size), FEATURE_MASK: str(_FP32_ON_THE_CPU)}
    return Layer("MemoryData", name, (), (name,), settings, (Weight.of(values),))


def may_use_fp16(layer: Layer) -> bool:
    """Whether the layer computes in fp16 under ncnn's default options, on ARM or on Vulkan."""
    return FEATURE_MASK not in layer.settings and layer.kind not in (*SOURCES, "Embed")


def _is_fp32(writer: Layer, masked: set[str]) -> bool:
    return writer.name in masked or writer.kind in ("Embed", "Input")


def _with_feeders(net: Net, kept: set[str]) -> set[str]:
    """A constant, or a Split of an fp32 blob, would round what it hands to a kept layer."""
    masked = set(kept)
    for layer in (layer for layer in net if layer.name in kept):
        for blob in layer.inputs:
            splits = []
            while (writer := net.writers[blob]).kind == "Split":
                splits.append(writer.name)
                blob = writer.inputs[0]
            if writer.kind == "MemoryData":
                masked.add(writer.name)
            if _is_fp32(writer, masked):
                masked.update(splits)
    return masked
