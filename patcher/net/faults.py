"""Layers that a release of ncnn gets wrong on some CPU, and the pass that avoids them.

`scripts/kernel_sweep/run` finds such faults, and `docs/ncnn-faults.md` describes each one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version

from packaging.version import Version

from patcher.net.kinds import Shapes, depth_of, window_of
from patcher.net.layers import Layer
from patcher.net.net import Net, chain, fed_through
from patcher.net.requantizing import is_int8
from patcher.net.settings import (
    GRID_COORDINATES_FIRST,
    INTERP_HAS_REFERENCE,
    OUTPUTS,
    PERMUTE_ORDER,
    Conv,
    Crop,
    Padding,
    Shape,
)

SPARE_COLUMNS = 2
_WITHOUT_SPARE_COLUMNS = {Crop.STARTS: "1,0", Crop.ENDS: f"1,{-SPARE_COLUMNS}", Crop.AXES: "1,2"}
# Permute's orders, for the grid of an image and of a volume.
_LAST_AXIS_FIRST = {False: 4, True: 18}
_FIRST_AXIS_OF_FOUR_LAST = 9


@dataclass(frozen=True)
class Fault:
    effect: str  # ends the sentence "ncnn ..."
    affects: Callable[[Net, Layer, Shapes], bool]  # a blob that has no shape may have any
    avoided: Callable[[Net, Layer], list[Layer]] | None  # None if we never make such a layer
    fixed_in: str | None = None  # the first release without it

    @property
    def is_present(self) -> bool:
        """The files need an ncnn as recent as the installed one, so older releases do not count."""
        return not self.fixed_in or Version(version("ncnn")) < Version(self.fixed_in)


def is_faulty_width(width: int) -> bool:
    """Of the result of a 3x3 depthwise convolution with stride 2."""
    return width % 4 >= SPARE_COLUMNS


def is_strided_depthwise(layer: Layer) -> bool:
    if layer.kind != "ConvolutionDepthWise" or is_int8(layer):
        return False
    channels = layer.setting(OUTPUTS)
    is_packed = layer.setting(Conv.GROUPS) == channels and channels % 8 == 0
    return is_packed and window_of(layer) == [(3, 3), (1, 1), (2, 2)] and depth_of(layer) in (0, 9)


def _has_wrong_column(net: Net, layer: Layer, shapes: Shapes) -> bool:
    if not is_strided_depthwise(layer):
        return False
    shape = shapes.get(layer.outputs[0])
    return not _has_spare_columns(net, layer) and (shape is None or is_faulty_width(shape[-1]))


def _has_spare_columns(net: Net, layer: Layer) -> bool:
    """A trace pads in a layer of its own. A Tile is the cast before a layer that is in fp32."""
    before, left = net.writers[layer.inputs[0]], layer.setting(Conv.PAD_LEFT)
    more = layer.setting(Conv.PAD_RIGHT, left) - left
    if before.kind == "Padding":
        more += max(before.setting(Padding.RIGHT) - before.setting(Padding.LEFT), 0)
    readers = net.readers_of(layer)
    readers = [
        x for cast in readers if cast.kind == "Tile" for x in net.readers_of(cast)
    ] or readers
    return more >= 2 * SPARE_COLUMNS and [x.kind for x in readers] == ["Crop"]


def _with_spare_columns(net: Net, layer: Layer) -> list[Layer]:
    """The wrong column is always one of the last two, so two more are computed and cut off.

    A feature mask would avoid the kernel too, but the loop that runs instead is far slower.
    """
    right = layer.setting(Conv.PAD_RIGHT, layer.setting(Conv.PAD_LEFT)) + 2 * SPARE_COLUMNS
    (result,), wide = layer.outputs, f"{layer.outputs[0]}_wide"
    return [
        layer.with_settings({Conv.PAD_RIGHT: right}, outputs=(wide,)),
        *chain("crop", wide, result, [("Crop", _WITHOUT_SPARE_COLUMNS)], layer.origin),
    ]


def lacks_int8_form(layer: Layer) -> bool:
    """Whether this is a grouped convolution that has to stay in float."""
    groups = layer.setting(Conv.GROUPS, 1) if layer.kind == "ConvolutionDepthWise" else 0
    return GROUPED_INT8.is_present and groups > 0 and layer.setting(OUTPUTS) // groups % 8 == 0


def _has_coordinates_last(net: Net, layer: Layer, shapes: Shapes) -> bool:
    return layer.kind == "GridSample" and not layer.setting(GRID_COORDINATES_FIRST)


def _with_coordinates_first(net: Net, layer: Layer) -> list[Layer]:
    """The trace asks pnnx for this form. It is lost where pnnx folds or shares a grid."""
    layer = layer.with_settings({GRID_COORDINATES_FIRST: 1})
    order = _LAST_AXIS_FIRST[_is_of_a_volume(net, layer.inputs[1])]
    return fed_through(layer, layer.inputs[1:], "planes", ("Permute", {PERMUTE_ORDER: order}))


def _is_of_a_volume(net: Net, grid: str) -> bool:
    """A grid is a constant, or comes from the Permute that the trace has for it."""
    while (writer := net.writers[grid]).kind == "Split":
        grid = writer.inputs[0]
    if writer.kind == "MemoryData":
        return bool(writer.setting(Shape.D))
    return writer.kind == "Permute" and writer.setting(PERMUTE_ORDER) == _FIRST_AXIS_OF_FOUR_LAST


def _overruns_the_heap(net: Net, layer: Layer, shapes: Shapes) -> bool:
    """The generic form has a plane of scratch space for each row, and fills one for each axis."""
    if not _has_coordinates_last(net, layer, shapes):
        return False
    shape = shapes.get(layer.inputs[1])
    return shape is None or shape[1] < shape[-1]


def _lacks_its_reference(net: Net, layer: Layer, shapes: Shapes) -> bool:
    """pnnx declares one for every formula of sizes, even if that reads only the first input."""
    is_alone = layer.kind == "Interp" and len(layer.inputs) == 1
    return is_alone and bool(layer.setting(INTERP_HAS_REFERENCE))


STRIDED_DEPTHWISE = Fault(
    "gets one column of this depthwise convolution wrong on ARM, in fp16",
    _has_wrong_column,
    _with_spare_columns,
)
GROUPED_INT8 = Fault(
    "leaves the result of this grouped int8 convolution unwritten, on x86 and on ARM",
    lambda net, layer, shapes: is_int8(layer) and lacks_int8_form(layer),
    None,
)
SHORT_GRID = Fault(
    "overruns the heap in this form of GridSample, on every CPU but x86",
    _overruns_the_heap,
    _with_coordinates_first,
)
MISSING_REFERENCE = Fault(
    "reads past the end of this Interp's list of inputs, which can crash on any CPU",
    _lacks_its_reference,
    lambda net, layer: [layer.with_settings({INTERP_HAS_REFERENCE: 0})],
)
FAULTS = STRIDED_DEPTHWISE, GROUPED_INT8, SHORT_GRID, MISSING_REFERENCE


def faults_in(net: Net, shapes: Shapes) -> Iterator[tuple[Layer, Fault]]:
    present = [fault for fault in FAULTS if fault.is_present]
    return ((x, fault) for x in net for fault in present if fault.affects(net, x, shapes))


def avoid_faults(net: Net, shapes: Shapes) -> Net:
    """`shapes` is empty where sizes are dynamic."""
    changes = {x.outputs: f.avoided(net, x) for x, f in faults_in(net, shapes) if f.avoided}
    return net.rewritten(lambda layer: changes.get(layer.outputs, [layer]))
