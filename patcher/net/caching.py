"""The pass that moves a decoder's keys and values into ncnn's own cache.

A plain blob is copied whole for each token. SDPA's cache grows in place.
"""

from collections.abc import Mapping
from dataclasses import replace

from patcher.net.attention import HAS_CACHE
from patcher.net.layers import Layer
from patcher.net.net import Net

_STARTS = 19  # a setting of Crop


def with_own_cache(net: Net, carried: Mapping[str, str]) -> tuple[Net, set[str]]:
    """`carried` has each input blob with its next value. Also gives the blobs that have moved."""
    changes: dict[str, list[Layer]] = {}
    moved: set[str] = set()
    for layer in (layer for layer in net if layer.kind == "SDPA"):
        keys, values = (_appending(net, blob, carried) for blob in layer.inputs[1:3])
        if not (keys and values):
            continue
        pasts, new = zip(keys[0].inputs, values[0].inputs, strict=True)
        inputs = layer.inputs[0], *new, *layer.inputs[3:], *pasts
        outputs = *layer.outputs, *(carried[past] for past in pasts)
        settings = {**layer.settings, HAS_CACHE: "1"}
        changes[layer.outputs[0]] = [
            replace(layer, inputs=inputs, outputs=outputs, settings=settings)
        ]
        changes |= {old.outputs[0]: [] for old in keys + values}
        moved |= {*pasts, *outputs[1:]}
    return net.rewritten(lambda layer: changes.get(layer.outputs[0], [layer])), moved


def _appending(net: Net, blob: str, carried: Mapping[str, str]) -> list[Layer]:
    """The layers that append to a cache, hand it out, and cut off its spare slot, or none."""
    layers: list[Layer] = []
    for kind in ("Crop", "Split", "Concat"):
        if (writer := net.writers[blob]).kind != kind:
            return []
        layers.insert(0, writer)
        blob = writer.inputs[0]
    concat, split, crop = layers
    is_all = len(concat.inputs) == 2 and set(split.outputs) == {*crop.inputs, carried.get(blob)}
    return layers if is_all and crop.settings.get(_STARTS) == '"1"' else []
