"""Takes attention apart, for passes that treat its steps one by one."""

import math
from collections.abc import Mapping
from dataclasses import replace

from patcher.net.kinds import Binary
from patcher.net.layers import Layer, linear_gemm
from patcher.net.net import Step, chain

HAS_MASK, SCALE, HAS_CACHE = 5, 6, 7  # settings of SDPA and of MultiHeadAttention
_SWAP_HEADS_AND_ROWS: Step = "Permute", {0: 2}


def mask_of(layer: Layer) -> str:
    if layer.kind not in ("MultiHeadAttention", "SDPA") or not layer.setting(HAS_MASK):
        return ""
    return layer.inputs[-3 if layer.setting(HAS_CACHE) else -1]


def split_attention(layer: Layer) -> list[Layer]:
    """Four linear layers around an SDPA. Any other layer stays as it is."""
    if layer.kind != "MultiHeadAttention":
        return [layer]
    width, heads, name, origin = layer.setting(0), layer.setting(1, 1), layer.name, layer.origin
    masks = [mask] if (mask := mask_of(layer)) else []
    *given, last = layer.inputs[: len(layer.inputs) - len(masks)]
    copies = [f"{name}_source{number}" for number in range(3 - len(given))]  # of the last
    layers = [Layer("Split", f"{name}_split", (last,), tuple(copies), origin=origin)]

    def linear(number: int, source: str, result: str) -> Layer:
        weights = layer.weights[2 * number : 2 * number + 2]
        rows = weights[1].slot.count
        return linear_gemm(f"{name}_{'qkvo'[number]}", source, result, rows, weights, origin)

    by_head = [f"{name}_{part}_heads" for part in "qkv"]
    to_heads: list[Step] = [("Reshape", {0: width // heads, 1: heads, 2: -1}), _SWAP_HEADS_AND_ROWS]
    for number, (source, result) in enumerate(zip([*given, *copies], by_head, strict=True)):
        flat = f"{result}_flat"
        layers += [linear(number, source, flat), *chain("step", flat, result, to_heads, origin)]
    scale = layer.settings.get(SCALE, f"{1 / math.sqrt(width // heads):e}")
    attended, merged = f"{name}_heads", f"{name}_merged"
    settings = {HAS_MASK: str(len(masks)), SCALE: scale}
    to_rows: list[Step] = [_SWAP_HEADS_AND_ROWS, ("Reshape", {0: width, 1: -1})]
    return [
        *layers,
        Layer("SDPA", name, (*by_head, *masks), (attended,), settings, (), origin),
        *chain("step", attended, merged, to_rows, origin),
        linear(3, merged, layer.outputs[0]),
    ]


def spell_out_scores(layer: Layer) -> list[Layer]:
    """An SDPA with a stated scale and no cache, as two products around a softmax."""
    if layer.kind != "SDPA" or not (scale := float(layer.settings.get(SCALE, 0))):
        return [layer]
    layers: list[Layer] = []

    def add(kind: str, inputs: tuple[str, ...], settings: Mapping[int, object]) -> str:
        name, text = f"{layer.name}_part{len(layers)}", {n: str(v) for n, v in settings.items()}
        layers.append(Layer(kind, name, inputs, (name,), text, (), layer.origin))
        return name

    def copies(blob: str, count: int) -> tuple[str, ...]:
        names = tuple(f"{blob}_copy{number}" for number in range(count))
        layers.append(Layer("Split", names[0], (blob,), names, origin=layer.origin))
        return names

    def reshaped(sizes: str, *inputs: str) -> str:
        return add("Reshape", inputs, {6: f'"{sizes}"'})

    q, k, v = (copies(blob, n) for blob, n in zip(layer.inputs, (3, 2, 2), strict=False))
    # Query heads that share their keys become more rows of one head.
    grouped = add("MatMul", (reshaped("0w,-1,1c", q[0], k[0]), k[1]), {0: 1})
    scores = add(
        "BinaryOp", (reshaped("0w,1h,-1", grouped, q[1]),), {0: Binary.MUL, 1: 1, 2: scale}
    )
    if mask := mask_of(layer):
        scores = add("BinaryOp", (scores, reshaped("0w,0h,-1", mask)), {0: Binary.ADD})
    weights = reshaped("0w,-1,1c", add("Softmax", (scores,), {0: -1, 1: 1}), v[0])
    reshaped("0w,1h,-1", add("MatMul", (weights, v[1]), {}), q[2])
    return [*layers[:-1], replace(layers[-1], outputs=layer.outputs)]
