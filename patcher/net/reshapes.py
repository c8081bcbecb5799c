"""The pass that speeds up reshapes which read their sizes off other blobs.

Unless such a reshape keeps its outermost size, which decides the packing, ncnn finds the place of
each element by division. That is over 100 times slower than a reshape with one input.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net, chain, fed_through
from patcher.net.settings import Shape
from patcher.runtime.manifest import NO_BATCH_AXIS, Blob

_OWN_SIZE = re.compile(r"\b0(?=[whdc])")
_MOST_BLOBS = 10  # a formula names each by one digit
_LESS_THE_OUTERMOST = {1: '"0w"', 2: '"0w,0h"', 3: '"0w,0h,0d"'}


def keep_packing_in_reshapes(net: Net, inputs: Iterable[Blob]) -> Net:
    """What follows from a batch of more than one item is left as it is."""
    batched = {x.blob for x in inputs if x.batch_axis is not None and x.shape[x.batch_axis] != 1}

    def change(layer: Layer) -> list[Layer]:
        is_reshape = layer.kind == "Reshape"
        sizes = _sizes_of_one_item(layer) if is_reshape else []
        if sizes is None or not batched.isdisjoint(layer.inputs):
            batched.update(layer.outputs)
        elif is_reshape and 1 < len(layer.inputs) < _MOST_BLOBS and "0" not in sizes:
            return _in_steps(layer, sizes)
        return [layer]

    return net.rewritten(change)


def _sizes_of_one_item(layer: Layer) -> list[str] | None:
    """Innermost first. None if the result may be a batch."""
    sizes = [""]
    for character in layer.settings.get(Shape.FORMULA, "").strip('"'):
        if character == "," and sizes[-1].count("(") == sizes[-1].count(")"):
            sizes.append("")
        else:
            sizes[-1] += character
    if layer.setting(Shape.BATCH_OUT, NO_BATCH_AXIS) == NO_BATCH_AXIS:
        return sizes
    return sizes[:-1] if layer.setting(Shape.BATCH_OUT) == 0 and sizes[-1] == "1" else None


def _in_steps(layer: Layer, sizes: list[str]) -> list[Layer]:
    """A plain reshape gives it its outermost size. If that is dynamic, a 1 stands before it."""
    (source, *rulers), (result,), before, after = layer.inputs, layer.outputs, [], []
    if not sizes[-1].isdigit():
        if len(sizes) not in _LESS_THE_OUTERMOST:
            return [layer]
        last_step = "Reshape", {Shape.FORMULA: _LESS_THE_OUTERMOST[len(sizes)]}
        after = chain("out", f"{result}_whole", result, [last_step], layer.origin)
        sizes, result = [*sizes, "1"], f"{result}_whole"
    formula, own_sizes = _OWN_SIZE.subn(str(len(layer.inputs)), ",".join(sizes))
    if own_sizes:
        copies = f"{source}_values", f"{source}_sizes"
        before = [Layer("Split", f"{source}_both", (source,), copies, origin=layer.origin)]
        source, rulers = copies[0], [*rulers, copies[1]]
    layer = replace(
        layer, inputs=(source, *rulers), outputs=(result,), settings={Shape.FORMULA: f'"{formula}"'}
    )
    rows = "Reshape", {Shape.W: -1, Shape.H: sizes[-1]}
    return [*before, *fed_through(layer, [source], "rows", rows), *after]
