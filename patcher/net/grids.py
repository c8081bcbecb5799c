"""The pass that makes GridSample safe off x86.

ncnn's generic form has a plane of scratch space for each channel of its grid, and fills one for
each coordinate. With the coordinates last, a grid of one row overruns the heap.
"""

from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net, fed_through

_COORDINATES_FIRST = 3  # GridSample's `permute_fusion`
_DEPTH = 11  # a setting of MemoryData
# Permute's orders, for the grid of an image and of a volume.
_LAST_AXIS_FIRST = {False: 4, True: 18}
_FIRST_AXIS_OF_FOUR_LAST = 9


def has_unsafe_grid(layer: Layer) -> bool:
    return layer.kind == "GridSample" and not layer.setting(_COORDINATES_FIRST)


def put_coordinates_first(net: Net) -> Net:
    """The trace asks pnnx for this form. It is lost where pnnx folds or shares a grid."""

    def change(layer: Layer) -> list[Layer]:
        if not has_unsafe_grid(layer):
            return [layer]
        layer = replace(layer, settings={**layer.settings, _COORDINATES_FIRST: "1"})
        order = _LAST_AXIS_FIRST[_is_of_a_volume(net, layer.inputs[1])]
        return fed_through(layer, layer.inputs[1:], "planes", ("Permute", {0: order}))

    return net.rewritten(change)


def _is_of_a_volume(net: Net, grid: str) -> bool:
    """A grid is a constant, or comes from the Permute that the trace has for it."""
    while (writer := net.writers[grid]).kind == "Split":
        grid = writer.inputs[0]
    if writer.kind == "MemoryData":
        return bool(writer.setting(_DEPTH))
    return writer.kind == "Permute" and writer.setting(0) == _FIRST_AXIS_OF_FOUR_LAST
