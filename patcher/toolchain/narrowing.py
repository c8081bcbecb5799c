"""Keeps large weights away from pnnx, which spends most of its time and memory on copying them.

In the trace that pnnx gets, such a layer reads only two of its input channels. pnnx converts it as
it would the whole layer, and the whole weights then take their place in the net.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.exactness import families
from patcher.graph.ir import Program, constant_of, dense_constant, family_of, type_of
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import is_one
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.settings import OUTPUTS, Clip, Conv, Crop, Embed, Gemm, InnerProduct, Shape
from patcher.net.weights import Slot, Weight

aten = torch.ops.aten

LEAST_ELEMENTS = 1 << 15
# The first channel's weights, which keep all values small. The second's are a multiple that names
# the call, and that lasts when pnnx scales both to fold a batch norm in.
_SMALL, _FRACTION = 2.0**-16, 0.375
_COUNTS = {
    "Convolution": Conv.WEIGHT_COUNT,
    "Convolution1D": Conv.WEIGHT_COUNT,
    "InnerProduct": InnerProduct.WEIGHT_COUNT,
    "Embed": Embed.WEIGHT_COUNT,
}
_INTO_ROWS = {Shape.FORMULA: '"0w,-1"'}  # a Reshape that pnnx may add, which fits any width
_PADS = families("pad constant_pad_nd")
_SLICES = families("slice select")
_AMONG_HEADS = families("reshape permute slice select clone mul div")


class Lost(Exception):
    """pnnx made something else of a narrowed call."""


def narrow_weights(program: Program) -> dict[Node, Tensor]:
    """For each call that can do without its own."""
    nodes = program.live_nodes()
    projections = {x for node in nodes for x in _projections(node)}
    calls = (x for x in nodes if x not in projections and _can_be_narrowed(x))
    return {call: _narrow_weight(call, number) for number, call in enumerate(calls, 1)}


def narrowed(call: Node, args: tuple, weight: Tensor) -> tuple:
    """The arguments of the narrowed call."""
    if call.target is aten.embedding.default:
        return weight, args[1].clamp(0, 1)
    axis = args[0].ndim - 1 if call.target is aten.linear.default else 1
    # pnnx would merge our slice with one beside it. It drops the clone only later.
    source = _argument(call, "input")
    is_sliced = any(family_of(x) in _SLICES for x in (source, *source.users))
    x = args[0].clone() if is_sliced else args[0]
    return aten.slice.Tensor(x, axis, 0, 2), weight, *args[2:]


def widened(net: Net, calls: Iterable[Node]) -> Net:
    """The net that pnnx would have made with the whole weights."""
    found = [(*marks, layer) for layer in net if (marks := _number_and_gains(layer))]
    by_number, whole, cuts = dict(enumerate(calls, 1)), {}, set()
    if sorted(number for number, *_ in found) != [*by_number]:
        raise Lost
    for number, gains, layer in found:
        weight = dense_constant(_argument(by_number[number], "weight"))
        whole[layer.name] = _whole(layer, weight, gains)
        cut = net.writers[layer.inputs[0]]
        while cut.kind == "Split" or cut.settings == _INTO_ROWS:
            cut = net.writers[cut.inputs[0]]
        if not _only_narrows(cut):
            raise Lost
        cuts.add(cut.name)
    return net.rewritten(lambda x: [whole.get(x.name, x)]).without(cuts)


def is_replaced(constant: Node, calls: Container[Node]) -> bool:
    """Whether only these calls read it, and each as its weight."""
    return all(x in calls and _argument(x, "weight") is constant for x in constant.users)


def _argument(call: Node, name: str) -> Any:
    return named_arguments(call.target, call.args, call.kwargs)[name]


def _weight_of(call: Node) -> Any:
    return constant_of(_argument(call, "weight"))


def _axis_of(call: Node) -> int:
    """Of the weight, with the input channels or a table's rows."""
    return int(call.target is not aten.embedding.default)


def _can_be_narrowed(call: Node) -> bool:
    if call.target in (aten.conv1d.default, aten.conv2d.default):
        # pnnx fuses a convolution with a padding or a global pooling before it.
        source = _argument(call, "input")
        is_padded = family_of(source) in _PADS or call.meta.get("spare_columns")
        fits = not (is_padded or all(map(is_one, type_of(source).shape[2:])))
        fits = fits and _argument(call, "groups") == 1
    else:
        fits = call.target in (aten.linear.default, aten.embedding.default)
    if not fits or (weight := _weight_of(call)) is None:
        return False
    return weight.numel() >= LEAST_ELEMENTS and weight.ndim > 1 and weight.shape[_axis_of(call)] > 2


def _projections(node: Node) -> list[Node]:
    """The linear layers around an attention, if pnnx may fuse them into MultiHeadAttention."""
    if family_of(node) is not aten.scaled_dot_product_attention:
        return []
    sources = (_argument(node, name) for name in ("query", "key", "value"))
    ends = [_past_heads(x, lambda x: x.all_input_nodes) for x in sources]
    ends += [_past_heads(x, lambda x: [*x.users]) for x in node.users]
    return ends if all(x.target is aten.linear.default for x in ends) else []


def _past_heads(node: Node, neighbours: Callable[[Node], list[Node]]) -> Node:
    """The nearest call that does more than to arrange the heads, or to scale them."""
    while family_of(node) in _AMONG_HEADS and len(node.all_input_nodes) == 1 and node.users:
        node = neighbours(node)[0]
    return node


def _narrow_weight(call: Node, number: int) -> Tensor:
    axis, whole = _axis_of(call), _weight_of(call)
    first = torch.full(whole.narrow(axis, 0, 1).shape, _SMALL)
    return torch.cat([first, first * (number + _FRACTION)], axis)


def _number_and_gains(layer: Layer) -> tuple[int, np.ndarray] | None:
    """Of a narrowed layer: its call's number, and the factor that pnnx gave each output channel."""
    if not layer.weights or layer.kind not in ("Gemm", *_COUNTS):
        return None
    outputs = layer.setting(Gemm.N if layer.kind == "Gemm" else OUTPUTS)
    rows = 1 if layer.kind == "Embed" else outputs
    if not rows or layer.weights[0].slot.count % (2 * rows):
        return None
    first, second = layer.weights[0].values.reshape(rows, 2, -1)[..., 0].T
    with np.errstate(all="ignore"):
        numbers = (second / first)[first != 0] - _FRACTION
    if not numbers.size or not np.allclose(numbers, numbers[0].round(), 0, 0.01):
        return None
    return int(numbers[0].round()), first / np.float32(_SMALL)


def _only_narrows(layer: Layer) -> bool:
    if layer.kind == "Clip":
        return [float(layer.settings.get(x, "nan")) for x in Clip] == [0, 1]
    ends = [layer.settings.get(x) for x in (Crop.STARTS, Crop.ENDS)]
    return layer.kind == "Crop" and ends == ["1,0", "1,2"]


def _whole(layer: Layer, weight: Tensor, gains: np.ndarray) -> Layer:
    values = weight.numpy().reshape(len(gains), -1)
    values.flags.writeable = False  # they may be the model's own
    load = values.ravel if (gains == 1).all() else lambda: (values * gains[:, None]).ravel()
    settings: dict[int, int] = {Gemm.K: weight.shape[1]}
    if layer.kind != "Gemm":
        settings = {_COUNTS[layer.kind]: values.size}
    settings |= {Embed.ROWS: len(weight)} if layer.kind == "Embed" else {}
    weights = Weight(load, Slot(values.size, is_tagged=True)), *layer.weights[1:]
    return layer.with_settings(settings, weights=weights)
