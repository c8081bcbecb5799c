"""The pass that moves a decoder's keys and values into ncnn's own cache.

A plain blob is copied whole for each token. SDPA's cache grows in place.
"""

from collections.abc import Mapping

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.settings import Attention, Crop


def with_own_cache(net: Net, carried: Mapping[str, str]) -> tuple[Net, set[str]]:
    """`carried` has each cache's input with its next value. Also gives the blobs that moved."""
    found = (_appending(net, *pair) for pair in carried.items())
    by_result = {layers[-1].outputs[0]: layers for layers in found if layers}
    changes: dict[str, list[Layer]] = {}
    moved: set[str] = set()
    for layer in (layer for layer in net if layer.kind == "SDPA"):
        keys, values = map(by_result.get, layer.inputs[1:3])
        if not (keys and values):
            continue
        pasts, new = zip(keys[0].inputs, values[0].inputs, strict=True)
        inputs = layer.inputs[0], *new, *layer.inputs[3:], *pasts
        outputs = *layer.outputs, *(carried[past] for past in pasts)
        cached = layer.with_settings({Attention.HAS_CACHE: 1}, inputs=inputs, outputs=outputs)
        changes |= {old.outputs[0]: [] for old in keys + values} | {layer.outputs[0]: [cached]}
        moved |= {*pasts, *outputs[1:]}
    return net.rewritten(lambda layer: changes.get(layer.outputs[0], [layer])), moved


def _appending(net: Net, past: str, following: str) -> list[Layer]:
    """The layers between a cache's two blobs, and the one that cuts off its spare slot.

    There are none if the model does anything else with the cache.
    """
    split = net.writers[following]
    layers = [*net.readers_of(net.writers[past]), split, *net.readers_of(split)[:1]]
    if [layer.kind for layer in layers] != ["Concat", "Split", "Crop"]:
        return []
    concat, _, crop = layers
    is_direct = concat.inputs[:-1] == (past,) and concat.outputs == split.inputs
    is_all = set(split.outputs) == {*crop.inputs, following}
    return (
        layers if is_direct and is_all and crop.settings.get(Crop.STARTS_FORMULA) == '"1"' else []
    )
