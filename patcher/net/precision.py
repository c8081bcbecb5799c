"""The one decision on how each layer stores its weights and computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from patcher.net.kinds import SOURCES, Shapes, is_product, multiply_adds
from patcher.net.layers import Layer
from patcher.net.masks import floor_masks
from patcher.net.net import Net, fed_through
from patcher.net.requantizing import is_int8, join_int8_convolutions
from patcher.net.settings import FEATURE_MASK, Shape
from patcher.net.weights import Weight

FP32_SUMS = 1  # of values that are stored in fp16
NO_VULKAN = 16
NO_WINOGRAD = 64
# No fp16, no bf16 and no Vulkan: on a GPU, ncnn never converts between two layers.
FP32_ON_THE_CPU = FP32_SUMS | 2 | 4 | NO_VULKAN
# ncnn does not cast the input of a masked layer either. A Tile with no settings does nothing and
# has no fp16 form, so one in front of the layer forces the cast.
_CAST = "Tile", {FEATURE_MASK: NO_VULKAN}


@dataclass(frozen=True)
class Reason:
    """Why a layer stays in fp32."""

    text: str
    is_unusual: bool = False  # the model has a value that fp16 cannot hold
    is_measured: bool = False  # a run failed without it
    rounds_weights: bool = False  # only its sums need fp32, so the file may still hold fp16
    rounds_values: bool = False  # so may the blobs, which lets the layer stay on a GPU

    def may_keep(self, layer: Layer) -> bool:
        return is_product(layer) if self.rounds_values else layer.kind not in SOURCES


Place = tuple[str, int]  # a layer, and one of its weights


@dataclass(frozen=True)
class RowsInFile:
    """What turns a quantised matrix back into rows, as `Table` has it."""

    scales: Place
    block: int
    row_factors: Place | None
    column_factors: Place | None


@dataclass(frozen=True)
class Form:
    """Layers that do one float layer's work in fewer bits. One of them has its name."""

    name: str
    layers: tuple[Layer, ...]
    rows: RowsInFile | None = None
    slowness: float = 0  # from 0 for the fastest form to 1 for float

    @property
    def stored_bytes(self) -> int:
        return sum(weight.stored_bytes for layer in self.layers for weight in layer.weights)


@dataclass(frozen=True)
class Precision:
    fp16_weights: bool
    in_fp32: Mapping[str, Reason] = field(default_factory=dict)  # by layer
    quantized: Mapping[str, Form] = field(default_factory=dict)
    is_for_gpu: bool = False

    @cached_property
    def with_fp32_values(self) -> set[str]:
        return {name for name, why in self.in_fp32.items() if not why.rounds_values}

    def keeping(self, layers: Mapping[str, Reason]) -> "Precision":
        added = {name: why for name, why in layers.items() if not self.keeps(name, why)}
        return replace(self, in_fp32={**self.in_fp32, **added})

    def keeps(self, layer: str, why: Reason) -> bool:
        """Whether the layer is already as exact as this reason asks."""
        if not (known := self.in_fp32.get(layer)):
            return False
        return known.rounds_weights + known.rounds_values <= why.rounds_weights + why.rounds_values

    def candidates(self, net: Net, why: Reason) -> list[Layer]:
        """The layers that this reason would make more exact."""
        return [x for x in net if why.may_keep(x) and not self.keeps(x.name, why)]

    def may_quantize(self, layer: str) -> bool:
        """A layer that is in fp32 only for its sums may be: int8 sums are exact."""
        why = self.in_fp32.get(layer)
        return layer not in self.quantized and (why is None or why.is_measured)

    def stores_fp16(self, layer: str) -> bool:
        why = self.in_fp32.get(layer)
        return self.fp16_weights and (why is None or why.rounds_weights)

    def applied_to(self, net: Net) -> Net:
        forms = {name: form.layers for name, form in self.quantized.items()}
        kept = self.with_fp32_values
        parts = {x.name for name in forms.keys() & kept for x in forms[name]}
        net = floor_masks(net.rewritten(lambda x: forms.get(x.name, [x])), kept)
        masked = _with_feeders(net, _with_steps_between(net, parts | kept))
        rows = (form.rows for form in self.quantized.values() if form.rows)
        read_by_loader = {x.row_factors[0] for x in rows if x.row_factors}  # as float32

        def change(layer: Layer) -> list[Layer]:
            is_feeder = layer.name in masked and layer.name not in self.in_fp32
            if self.stores_fp16(layer.name) and not (is_feeder or layer.name in read_by_loader):
                layer = replace(layer, weights=tuple(w.in_fp16() for w in layer.weights))
            if layer.name in self.in_fp32 and layer.name not in masked and not is_int8(layer):
                return [with_mask(layer, FP32_SUMS | NO_WINOGRAD)]  # whose tiles would be rounded
            if layer.name not in masked or layer.kind == "Embed":  # which has only an fp32 form
                return [layer]
            layer = with_mask(layer, FP32_ON_THE_CPU)
            borders = [blob for blob in layer.inputs if not _is_fp32(net.writers[blob], masked)]
            return fed_through(layer, borders, "fp32", _CAST)

        return join_int8_convolutions(net.rewritten(change))

    def fp16_share(self, net: Net, shapes: Shapes) -> float:
        """Of the multiply-adds."""
        work = {layer.name: multiply_adds(layer, shapes) for layer in net}
        return 1 - sum(work[name] for name in self.in_fp32) / max(sum(work.values()), 1)


def with_mask(layer: Layer, bits: int) -> Layer:
    return layer.with_settings({FEATURE_MASK: layer.setting(FEATURE_MASK) | bits})


def constant_in_fp32(name: str, values: np.ndarray) -> Layer:
    settings = {Shape.W: str(values.size), FEATURE_MASK: str(FP32_ON_THE_CPU)}
    return Layer("MemoryData", name, (), (name,), settings, (Weight.of(values),))


def may_use_fp16(layer: Layer) -> bool:
    """Whether the layer computes in fp16 under ncnn's default options, on ARM or on Vulkan."""
    has_no_fp16_form = layer.kind in (*SOURCES, "Embed") or is_int8(layer)
    return not layer.setting(FEATURE_MASK) & ~(FP32_SUMS | NO_WINOGRAD) and not has_no_fp16_form


def _is_fp32(writer: Layer, masked: set[str]) -> bool:
    return writer.name in masked or writer.kind in ("Embed", "Input")


def _with_steps_between(net: Net, kept: set[str]) -> set[str]:
    """A cheap layer between two that are in fp32 costs less in fp32 than two casts do."""
    leading = set(kept)
    for layer in reversed(net.layers):
        if not is_product(layer) and any(x.name in leading for x in net.readers_of(layer)):
            leading.add(layer.name)
    masked = set(kept)
    for layer in (layer for layer in net if layer.name in leading):
        writers = [net.writers[blob] for blob in layer.inputs]
        computed = [writer.name for writer in writers if writer.kind not in SOURCES]
        if computed and masked.issuperset(computed):
            masked.add(layer.name)
    return masked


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
