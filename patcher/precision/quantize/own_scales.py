"""int8 forms for the convolutions of an already quantised model, with that model's scales."""

from dataclasses import replace

import numpy as np

from patcher.net.faults import lacks_int8_form
from patcher.net.kinds import MOVE_VALUES, Binary, Unary, depth_of, scalar_of, window_of
from patcher.net.layers import Layer
from patcher.net.linear import matrix_of
from patcher.net.net import Net
from patcher.net.precision import Form
from patcher.net.requantizing import CONVOLUTIONS, leveller
from patcher.net.settings import ACTIVATION, ACTIVATION_VALUES, OPERATION, OUTPUTS, Clip, Conv
from patcher.precision.quantize import rounding
from patcher.precision.quantize.forms import has_own_padding, int8_convolution

_LEVELS, _OFF_GRID = 127, 1e-3
_WIDEST = 1e30  # pnnx writes a missing limit as the largest float
_MAXIMUM = 0  # a kind of Pooling
_CLIP = 3  # an activation


def forms_with_own_scales(net: Net) -> dict[str, Form]:
    """For those that ncnn computes exactly as the model does."""
    forms = {}
    for layer in (x for x in net if x.kind in CONVOLUTIONS and x.weights):
        if Conv.PAD_VALUE in layer.settings or lacks_int8_form(layer):
            continue
        if (step := _step_of(net, layer.inputs[0])) and (steps := _weight_steps(layer)) is not None:
            whole = np.rint(_rows_with_a_scale(layer) / steps).astype(np.int8)
            forms[layer.name] = int8_convolution(layer, whole, 1 / steps, 1 / step)
    return forms


def forms_within_clips(net: Net, layer: Layer) -> list[Form]:
    """For a convolution whose input is clipped to the range that it was once rounded in."""
    if not (limits := _limits_of(net, layer.inputs[0])):
        return []
    low, high = limits
    # ncnn has no zero point, so the middle of the range moves to zero. The sign keeps the
    # padding positive: x86 gets a negative one wrong.
    step, sign = (high - low) / 255, -1 if low + high > 0 else 1
    zero = min(int(abs(low + high) / 2 / step + _OFF_GRID), _LEVELS)
    if not zero or has_own_padding(layer):
        step, sign, zero = max(-low, high) / (_LEVELS + 1), 1, 0
    matrix = sign * _rows_with_a_scale(layer)
    steps = _weight_steps(layer)
    scales = rounding.least_error_scales(matrix) if steps is None else 1 / steps
    whole = rounding.levels(matrix, scales)
    correction = -zero * step * (whole / scales).reshape(layer.setting(OUTPUTS), -1).sum(1)
    form = int8_convolution(layer, whole, scales, 1 / step, correction)
    if not zero:
        return [form]
    ones, (own,) = np.ones(_input_channels(layer)), form.layers
    front = leveller(layer, sign * ones, zero * step * ones)
    own = own.with_settings({Conv.PAD_VALUE: f"{zero}.0"}, inputs=front.outputs)
    return [replace(form, layers=(front, own))]


def _limits_of(net: Net, blob: str) -> tuple[float, float] | None:
    layer = _maker_of_levels(net, blob)
    if layer.kind == "Clip":
        values = [layer.settings.get(Clip.LEAST, "-inf"), layer.settings.get(Clip.MOST, "inf")]
    elif layer.kind in (*CONVOLUTIONS, "InnerProduct") and layer.setting(ACTIVATION) == _CLIP:
        values = layer.settings[ACTIVATION_VALUES].split(",")[1:]
    else:
        return None
    low, high = map(float, values)
    return (low, high) if -_WIDEST < low <= 0 <= high < _WIDEST and low < high else None


def _input_channels(layer: Layer) -> int:
    width, height = window_of(layer)[0]
    return depth_of(layer) // (width * height) * layer.setting(Conv.GROUPS, 1)


def _maker_of_levels(net: Net, blob: str) -> Layer:
    layer = net.writers[blob]
    while _keeps_levels(layer):
        layer = net.writers[layer.inputs[0]]
    return layer


def _step_of(net: Net, blob: str) -> float | None:
    """Of a blob that is whole numbers within int8, times a step."""
    layer = _maker_of_levels(net, blob)
    if not (step := _operand(layer, Binary.MUL)) or step < 0:
        return None
    clip = net.writers[layer.inputs[0]]
    if zero := _operand(clip, Binary.SUB):
        clip = net.writers[clip.inputs[0]]
    if clip.kind != "Clip" or any(abs(float(clip.settings[n]) - zero) > _LEVELS for n in Clip):
        return None
    rounded = net.writers[clip.inputs[0]]
    if _operand(rounded, Binary.ADD) == zero != 0:
        rounded = net.writers[rounded.inputs[0]]
    is_whole = (
        rounded.kind == "UnaryOp" and rounded.setting(OPERATION) == Unary.ROUND and zero % 1 == 0
    )
    return step if is_whole else None


def _keeps_levels(layer: Layer) -> bool:
    is_maximum = layer.kind == "Pooling" and layer.setting(OPERATION) == _MAXIMUM
    is_relu = layer.kind == "ReLU" and not layer.settings
    return len(layer.inputs) == 1 and (is_maximum or is_relu or layer.kind in MOVE_VALUES)


def _operand(layer: Layer, operation: Binary) -> float:
    return (
        (scalar_of(layer) or 0)
        if layer.kind == "BinaryOp" and layer.setting(OPERATION) == operation
        else 0
    )


def _rows_with_a_scale(layer: Layer) -> np.ndarray:
    """One for each output, or for each group of a grouped convolution."""
    is_grouped = layer.kind == "ConvolutionDepthWise"
    return matrix_of(layer).reshape(
        layer.setting(Conv.GROUPS, 1) if is_grouped else layer.setting(OUTPUTS), -1
    )


def _weight_steps(layer: Layer) -> np.ndarray | None:
    """A column with one for each row, if the weights are whole numbers of them."""
    matrix = _rows_with_a_scale(layer)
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
