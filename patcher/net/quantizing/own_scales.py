"""Finds the convolutions of an already quantised model that ncnn's int8 computes exactly."""

import numpy as np

from patcher.net.kinds import MOVE_VALUES, Binary, Unary, scalar_of
from patcher.net.layers import Layer
from patcher.net.linear import matrix_of
from patcher.net.net import Net
from patcher.net.precision import Form
from patcher.net.quantizing.forms import int8_convolution
from patcher.net.requantizing import CONVOLUTIONS

_LEVELS, _OFF_GRID = 127, 1e-3
_MAXIMUM = 0  # a kind of Pooling


def forms_with_own_scales(net: Net) -> dict[str, Form]:
    forms = {}
    for layer in (x for x in net if x.kind in CONVOLUTIONS and x.weights and 18 not in x.settings):
        if (step := _step_of(net, layer.inputs[0])) and (steps := _weight_steps(layer)) is not None:
            whole = np.rint(matrix_of(layer).reshape(len(steps), -1) / steps).astype(np.int8)
            forms[layer.name] = int8_convolution(layer, whole, 1 / steps, 1 / step)
    return forms


def _step_of(net: Net, blob: str) -> float | None:
    """Of a blob that is whole numbers within int8, times a step."""
    layer = net.writers[blob]
    while _keeps_levels(layer):
        layer = net.writers[layer.inputs[0]]
    if not (step := _operand(layer, Binary.MUL)) or step < 0:
        return None
    clip = net.writers[layer.inputs[0]]
    if zero := _operand(clip, Binary.SUB):
        clip = net.writers[clip.inputs[0]]
    if clip.kind != "Clip" or any(abs(float(clip.settings[n]) - zero) > _LEVELS for n in (0, 1)):
        return None
    rounded = net.writers[clip.inputs[0]]
    if _operand(rounded, Binary.ADD) == zero != 0:
        rounded = net.writers[rounded.inputs[0]]
    is_whole = rounded.kind == "UnaryOp" and rounded.setting(0) == Unary.ROUND and zero % 1 == 0
    return step if is_whole else None


def _keeps_levels(layer: Layer) -> bool:
    is_maximum = layer.kind == "Pooling" and layer.setting(0) == _MAXIMUM
    is_relu = layer.kind == "ReLU" and not layer.settings
    return len(layer.inputs) == 1 and (is_maximum or is_relu or layer.kind in MOVE_VALUES)


def _operand(layer: Layer, operation: Binary) -> float:
    return (
        (scalar_of(layer) or 0) if layer.kind == "BinaryOp" and layer.setting(0) == operation else 0
    )


def _weight_steps(layer: Layer) -> np.ndarray | None:
    """A column with one for each output, or for each group of a grouped convolution."""
    is_grouped = layer.kind == "ConvolutionDepthWise"
    matrix = matrix_of(layer).reshape(layer.setting(7, 1) if is_grouped else layer.setting(0), -1)
    largest = np.abs(matrix).max(1, keepdims=True)
    steps = np.where(largest > 0, 0, 1.0)
    for count in range(_LEVELS + 1, 0, -1):
        open_rows = np.flatnonzero(steps == 0)
        levels = matrix[open_rows] * count / largest[open_rows]
        fits = (np.abs(levels - np.rint(levels)).max(1) < _OFF_GRID) & (
            levels.max(1) < _LEVELS + 0.5
        )
        steps[open_rows[fits]] = largest[open_rows[fits]] / count
    return steps if steps.all() else None
