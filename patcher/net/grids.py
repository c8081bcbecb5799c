"""The pass that makes GridSample safe off x86.

ncnn's generic form has a plane of scratch space for each channel of its grid, and fills one for
each coordinate. With the coordinates last, a grid of one row overruns the heap.
"""

from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net, fed_through

_COORDINATES_FIRST = 3  # GridSample's `permute_fusion`
_LAST_AXIS_FIRST = "Permute", {0: 4}


def has_unsafe_grid(layer: Layer) -> bool:
    return layer.kind == "GridSample" and not layer.setting(_COORDINATES_FIRST)


def put_coordinates_first(net: Net) -> Net:
    """The trace asks pnnx for this form. It is lost where pnnx folds or shares a flat grid."""

    def change(layer: Layer) -> list[Layer]:
        if not has_unsafe_grid(layer):
            return [layer]
        layer = replace(layer, settings={**layer.settings, _COORDINATES_FIRST: "1"})
        return fed_through(layer, layer.inputs[1:], "planes", _LAST_AXIS_FIRST)

    return net.rewritten(change)
