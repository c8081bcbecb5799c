"""Takes attention apart, for passes that treat its steps one by one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from patcher.net.kinds import Binary, with_scalar
from patcher.net.layers import Layer, as_written, linear_gemm
from patcher.net.net import Step, chain
from patcher.net.settings import (
    MATMUL_TRANSPOSES_B,
    OPERATION,
    PERMUTE_ORDER,
    Attention,
    Shape,
    Softmax,
)

_SWAP_HEADS_AND_ROWS: Step = "Permute", {PERMUTE_ORDER: 2}


def mask_of(layer: Layer) -> str:
    if layer.kind not in ("MultiHeadAttention", "SDPA") or not layer.setting(Attention.HAS_MASK):
        return ""
    return layer.inputs[-3 if layer.setting(Attention.HAS_CACHE) else -1]


def split_attention(layer: Layer) -> list[Layer]:
    """Four linear layers around an SDPA. Any other layer stays as it is."""
    if layer.kind != "MultiHeadAttention":
        return [layer]
    width, heads = layer.setting(Attention.WIDTH), layer.setting(Attention.HEADS, 1)
    name, origin = layer.name, layer.origin
    masks = [mask] if (mask := mask_of(layer)) else []
    *given, last = layer.inputs[: len(layer.inputs) - len(masks)]
    copies = [f"{name}_source{number}" for number in range(3 - len(given))]  # of the last
    layers = [Layer("Split", f"{name}_split", (last,), tuple(copies), origin=origin)]

    def linear(number: int, source: str, result: str) -> Layer:
        weights = layer.weights[2 * number : 2 * number + 2]
        rows = weights[1].slot.count
        return linear_gemm(f"{name}_{'qkvo'[number]}", source, result, rows, weights, origin)

    by_head = [f"{name}_{part}_heads" for part in "qkv"]
    to_heads: list[Step] = [
        ("Reshape", {Shape.W: width // heads, Shape.H: heads, Shape.C: -1}),
        _SWAP_HEADS_AND_ROWS,
    ]
    for number, (source, result) in enumerate(zip([*given, *copies], by_head, strict=True)):
        flat = f"{result}_flat"
        layers += [linear(number, source, flat), *chain("step", flat, result, to_heads, origin)]
    scale = layer.settings.get(Attention.SCALE, f"{1 / math.sqrt(width // heads):e}")
    attended, merged = f"{name}_heads", f"{name}_merged"
    settings = as_written({Attention.HAS_MASK: len(masks), Attention.SCALE: scale})
    to_rows: list[Step] = [_SWAP_HEADS_AND_ROWS, ("Reshape", {Shape.W: width, Shape.H: -1})]
    return [
        *layers,
        Layer("SDPA", name, (*by_head, *masks), (attended,), settings, (), origin),
        *chain("step", attended, merged, to_rows, origin),
        linear(3, merged, layer.outputs[0]),
    ]


def spell_out_scores(layer: Layer) -> list[Layer]:
    """An SDPA with a stated scale and no cache, as two products around a softmax."""
    if layer.kind != "SDPA" or not (scale := float(layer.settings.get(Attention.SCALE, 0))):
        return [layer]
    layers: list[Layer] = []

    def add(kind: str, inputs: tuple[str, ...], settings: Mapping[Any, object]) -> str:
        name, text = f"{layer.name}_part{len(layers)}", as_written(settings)
        layers.append(Layer(kind, name, inputs, (name,), text, (), layer.origin))
        return name

    def copies(blob: str, count: int) -> tuple[str, ...]:
        names = tuple(f"{blob}_copy{number}" for number in range(count))
        layers.append(Layer("Split", names[0], (blob,), names, origin=layer.origin))
        return names

    def reshaped(sizes: str, *inputs: str) -> str:
        return add("Reshape", inputs, {Shape.FORMULA: f'"{sizes}"'})

    q, k, v = (copies(blob, n) for blob, n in zip(layer.inputs, (3, 2, 2), strict=False))
    # Query heads that share their keys become more rows of one head.
    grouped = add("MatMul", (reshaped("0w,-1,1c", q[0], k[0]), k[1]), {MATMUL_TRANSPOSES_B: 1})
    scores = add("BinaryOp", (reshaped("0w,1h,-1", grouped, q[1]),), with_scalar(Binary.MUL, scale))
    if mask := mask_of(layer):
        scores = add("BinaryOp", (scores, reshaped("0w,0h,-1", mask)), {OPERATION: Binary.ADD})
    weights = reshaped(
        "0w,-1,1c",
        add("Softmax", (scores,), {Softmax.AXIS: -1, Softmax.COUNTS_AXES_RIGHTLY: 1}),
        v[0],
    )
    reshaped("0w,1h,-1", add("MatMul", (weights, v[1]), {}), q[2])
    return [*layers[:-1], replace(layers[-1], outputs=layer.outputs)]
