"""The pass that keeps vast attention masks finite in fp16.

There `finfo.min` is minus infinity, so a row that is all hidden turns to NaN, and spoils the rest.
A smaller constant would change such rows in fp32. So the scores get a floor that the net computes:
-665 where it runs in fp16, and minus infinity where it does not. It is no lower because ARM's
attention divides the mask by its scale.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from patcher.net.attention import mask_of
from patcher.net.kinds import Binary, Unary, is_product, scalar_of, value_inputs, with_scalar
from patcher.net.layers import Layer
from patcher.net.limits import scale_of
from patcher.net.net import Net, Step, chain
from patcher.net.settings import OPERATION, Shape
from patcher.net.weights import Weight
from patcher.report.findings import Origin

_VAST = 1000
_ROUNDED_IN_FP16 = np.array([2048.25], np.float32)
_FLOOR: list[Step] = [
    ("BinaryOp", with_scalar(Binary.SUB, 2048.0)),  # 0 in fp16, else 0.25
    ("BinaryOp", with_scalar(Binary.MUL, 400.0)),
    ("BinaryOp", with_scalar(Binary.ADD, 6.5)),
    ("UnaryOp", {OPERATION: Unary.EXP}),
    ("UnaryOp", {OPERATION: Unary.NEG}),
]


def floor_masks(net: Net, in_fp32: Collection[str]) -> Net:
    vast = _vast_blobs(net)
    masks = [blob for x in net if x.name not in in_fp32 and (blob := _mask_of(x)) in vast]
    if not masks:
        return net
    # A mask that every block takes is raised once, before it is handed out.
    shared = {x.name: x for x in map(net.writers.__getitem__, masks) if x.kind == "Split"}
    shared = {name: x for name, x in shared.items() if set(masks).issuperset(x.outputs)}
    masks = [blob for blob in masks if net.writers[blob].name not in shared]
    floors = {blob: f"{blob}_floor" for blob in (*masks, *(x.inputs[0] for x in shared.values()))}

    def change(layer: Layer) -> list[Layer]:
        if (blob := layer.inputs[0] if layer.name in shared else _mask_of(layer)) not in floors:
            return [layer]
        finite, inputs = f"{blob}_finite", (blob, floors[blob])
        raised = Layer(
            "BinaryOp", finite, inputs, (finite,), {OPERATION: str(Binary.MAX)}, (), layer.origin
        )
        return [
            raised,
            replace(layer, inputs=tuple(finite if b == blob else b for b in layer.inputs)),
        ]

    probe = "fp16_probe"
    making = [
        Layer("MemoryData", probe, (), (probe,), {Shape.W: "1"}, (Weight.of(_ROUNDED_IN_FP16),)),
        *chain("step", probe, "mask_floor", _FLOOR, Origin()),
        Layer("Split", "mask_floors", ("mask_floor",), tuple(floors.values())),
    ]
    layers = net.rewritten(change).layers
    start = next(place for place, layer in enumerate(layers) if layer.kind != "Input")
    return Net((*layers[:start], *making, *layers[start:]))


def _mask_of(layer: Layer) -> str:
    return layer.inputs[0] if layer.kind == "Softmax" else mask_of(layer)


def _vast_blobs(net: Net) -> set[str]:
    """Those that a vast constant reaches, before any softmax or product."""
    vast: set[str] = set()
    for layer in net:
        if layer.kind == "MemoryData":
            is_vast = any(scale_of(weight.values) > _VAST for weight in layer.weights)
        else:
            is_vast = abs(scalar_of(layer) or 0) > _VAST or not vast.isdisjoint(value_inputs(layer))
        if is_vast and not is_product(layer) and layer.kind != "Softmax":
            vast.update(layer.outputs)
    return vast
