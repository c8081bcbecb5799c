"""Finds the layers that must be exact for any input: those of integers, masks and coordinates.

Lowering makes every such value from an integer input, a dynamic size, or a layer that rounds or
takes a sign. So they can be found from the graph alone, and the answer holds at every size.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from patcher.net.kinds import Unary, depth_of, is_product, scalar_of, value_inputs
from patcher.net.layers import Layer
from patcher.net.limits import loses_an_offset
from patcher.net.linear import is_linear_gemm, matrix_of
from patcher.net.net import Net
from patcher.net.precision import Reason
from patcher.net.settings import OPERATION

WHOLE = Reason("it computes with integers, masks or positions")
DECIDES = Reason("it leads to a comparison or a rounding")
COORDINATES = Reason("it is a lookup, or leads to the coordinates of one")
PHASE = Reason("it leads to a phase, which grows with the length")
CARRIED = Reason("it leads to state, in which rounding would add up")

FED_BACK = Reason("its result comes back to it as state, so its rounding would add up")
CANCELS = Reason("its weights cancel, so an offset in the input would magnify their rounding")

_BY_ROW = {"InnerProduct", "Convolution", "Convolution1D", "ConvolutionDepthWise"}
_SQUASH = {"Sigmoid", "TanH", "Softmax", "GRU", "LSTM", "RNN", "LayerNorm", "RMSNorm", "GroupNorm"}
_ROUNDINGS = {Unary.CEIL, Unary.FLOOR, Unary.ROUND, Unary.SIGN, Unary.TRUNC}


def exact_layers(
    net: Net,
    integer_inputs: Collection[str],
    states: Collection[str],
    full_weights: Collection[str],
) -> dict[str, Reason]:
    """By name. A table among the layers with `full_weights` stays exact up to the next product."""
    tables = [x.outputs[0] for x in net if x.kind == "Embed" and x.name in full_weights]
    found = dict.fromkeys(_from_integers(net, [*integer_inputs, *tables]), WHOLE)
    decided = [layer.inputs[0] for layer in net if _rounds(layer) and not _is_dropped(net, layer)]
    lookups = [layer for layer in net if layer.kind == "GridSample"]
    grids = [layer.name for layer in lookups] + [*_leading_to(net, (x.inputs[1] for x in lookups))]
    return (
        dict.fromkeys(_phases(net), PHASE)
        | dict.fromkeys(_leading_to(net, states), CARRIED)
        | dict.fromkeys(_leading_to(net, decided), DECIDES)
        | dict.fromkeys(grids, COORDINATES)
        | found
    )


def amplifying_layers(
    net: Net, float_inputs: Collection[str], states: Mapping[str, str]
) -> dict[str, Reason]:
    """The products whose rounding can grow beyond any that a test shows.

    `states` has each input blob that is state, with the blob of its next value.
    """
    first = _after(net, float_inputs, is_product)
    matrices = (x for x in first if x.weights and (x.kind in _BY_ROW or is_linear_gemm(x)))
    found = {x.name: CANCELS for x in matrices if loses_an_offset(matrix_of(x))}

    def squashes(layer: Layer) -> bool:
        return layer.kind in _SQUASH or (
            layer.kind == "UnaryOp" and layer.setting(OPERATION) == Unary.TANH
        )

    for before, after in states.items():
        needed = {after}
        for layer in reversed(_after(net, [before], squashes)):
            if not (needed.isdisjoint(layer.outputs) or squashes(layer)):
                needed.update(value_inputs(layer))
                found |= {layer.name: FED_BACK} if is_product(layer) and layer.weights else {}
    return found


def _after(net: Net, blobs: Iterable[str], is_end: Callable[[Layer], bool]) -> list[Layer]:
    """The layers that the values of these blobs reach, up to and with the ends."""
    reached, layers = set(blobs), []
    for layer in (x for x in net if not reached.isdisjoint(value_inputs(x))):
        layers.append(layer)
        reached.update(() if is_end(layer) else layer.outputs)
    return layers


def _from_integers(net: Net, integer_inputs: Collection[str]) -> Iterator[str]:
    """The layers whose results follow from integers and constants, with no data mixed in."""
    exact, constant = set(integer_inputs), set[str]()
    for layer in (layer for layer in net if layer.kind != "Input"):
        if constant.issuperset(layer.inputs):
            constant.update(layer.outputs)
            continue
        has_data = any(blob not in exact and blob not in constant for blob in value_inputs(layer))
        if _rounds(layer) or not (has_data or _gives_data(net, layer)):
            exact.update(layer.outputs)
            yield layer.name


def _phases(net: Net) -> Iterator[str]:
    """The layers that lead to a sine through a running sum, which grows with the length."""
    summing = {x.name for x in net if x.kind == "CumulativeSum"}
    for layer in net if summing else ():
        is_wave = layer.kind == "UnaryOp" and layer.setting(OPERATION) in (Unary.SIN, Unary.COS)
        if is_wave and summing & (before := _leading_to(net, layer.outputs)):
            yield from before


def _rounds(layer: Layer) -> bool:
    return layer.kind == "UnaryOp" and layer.setting(OPERATION) in _ROUNDINGS


def _is_dropped(net: Net, layer: Layer) -> bool:
    """`sign(x) * 0` is how lowering makes a zero that pnnx cannot fold."""
    return [scalar_of(reader) for reader in net.readers_of(layer)] == [0]


def _gives_data(net: Net, layer: Layer) -> bool:
    """Learned weights end the exact part. An outer product, as of positions and rates, does not."""
    if layer.kind == "GridSample":
        return not _has_whole_weights(net.writers[layer.inputs[0]])
    is_learned = layer.kind == "Embed" or (is_product(layer) and depth_of(layer) != 1)
    return is_learned and not _has_whole_weights(layer)


def _has_whole_weights(layer: Layer) -> bool:
    def is_whole(values: np.ndarray) -> bool:
        # A sample settles it for nearly all learned weights, which spares reading them.
        return all(np.array_equal(part, np.trunc(part)) for part in (values[::4099], values))

    return all(is_whole(weight.values) for weight in layer.weights)


def _leading_to(net: Net, blobs: Iterable[str]) -> set[str]:
    """The layers before these blobs, as far back as the nearest products and tables."""
    pending, found = list(blobs), set[str]()
    while pending:
        layer = net.writers[pending.pop()]
        is_end = is_product(layer) or layer.kind in ("Embed", "Input")
        if not is_end and layer.name not in found:
            found.add(layer.name)
            pending += value_inputs(layer)
    return found
