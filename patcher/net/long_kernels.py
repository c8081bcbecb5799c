"""Gives wide 1-D convolutions of 9 or 11 taps Winograd's form, which is twice as fast.

ncnn has that form only for 3x3 kernels. Cut a signal into rows of three samples, and let each row
run on into the next: a 3x3 kernel then covers nine consecutive taps. With rows of four it covers
taps 0 to 10 but for 3 and 7, and a 2x1 kernel adds those. No weight is stored twice.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from patcher.net.kinds import Binary, Shapes, depth_of, window_of
from patcher.net.layers import Layer, as_written
from patcher.net.net import Net, Step, chain
from patcher.net.settings import (
    ACTIVATION,
    ACTIVATION_VALUES,
    CONCAT_AXIS,
    OPERATION,
    OUTPUTS,
    PERMUTE_ORDER,
    RELU_SLOPE,
    Activation,
    Conv,
    Crop,
    Padding,
    Shape,
)
from patcher.net.weights import Slot, Weight

_ROW_FOR_TAPS = {9: 3, 11: 4}
_LOST_ROWS = 3  # at the end of the signal
# Below these, moving the samples takes as long as the form saves.
_LEAST_CHANNELS, _LEAST_ROWS = 128, 32
_TO_THE_END = -233


def has_long_kernel(net: Net, layer: Layer) -> bool:
    """The layer is a 1-D convolution as `signals.py` leaves it, with one row."""
    if layer.kind != "Convolution" or not layer.weights:
        return False
    (taps, height), _, (stride, _) = window_of(layer)
    before, left = net.writers[layer.inputs[0]], layer.setting(Conv.PAD_LEFT)
    top = layer.setting(Conv.PAD_TOP, left)
    return (
        (before.kind, before.settings.get(Shape.H)) == ("Reshape", "1")
        and (height, stride, top, layer.setting(Conv.PAD_BOTTOM, top)) == (1, 1, 0, 0)
        and taps in _ROW_FOR_TAPS
        and min(layer.setting(OUTPUTS), depth_of(layer) // taps) >= _LEAST_CHANNELS
        and left >= 0
        and not float(layer.settings.get(Conv.PAD_VALUE, 0))
        and layer.setting(ACTIVATION) in (Activation.NONE, Activation.RELU, Activation.LEAKY_RELU)
    )


def folded(layer: Layer, shapes: Shapes) -> list[Layer] | None:
    """None if the example, whose `shapes` these are, is too short. It is right for every length."""
    row, step = _ROW_FOR_TAPS[layer.setting(Conv.KERNEL_W)], layer.setting(Conv.DILATION_W, 1)
    is_long = shapes[layer.outputs[0]][-1] >= _LEAST_ROWS * row * step
    return _in_rows(layer, row, step) if is_long else None


def _in_rows(layer: Layer, row: int, step: int) -> list[Layer]:
    """A dilation makes `step` signals of one, whose rows stand below one another."""
    (source,), (result,), taps = layer.inputs, layer.outputs, layer.setting(Conv.KERNEL_W)
    signal, ruler, rows, sums = (f"{result}_{x}" for x in ("values", "ruler", "rows", "sums"))
    inputs, outputs, block = depth_of(layer) // taps, layer.setting(OUTPUTS), row * step
    left = layer.setting(Conv.PAD_LEFT)
    growth = left + layer.setting(Conv.PAD_RIGHT, left) - (taps - 1) * step
    before = left + (row - 3) * step
    after = growth + (_LOST_ROWS + 1) * block - 1 - before
    swap: Step = "Permute", {PERMUTE_ORDER: 1}
    apart = [_reshape(inputs, -1, step), swap]
    together = [("Padding", {Padding.BOTTOM: _LOST_ROWS}), _reshape(outputs, step, -1), swap]
    into_rows = [
        ("Padding", {Padding.LEFT: before, Padding.RIGHT: after}),
        _first_samples(f"*(//(0w,{block}),{block})"),
        *apart * (step > 1),
        _reshape(inputs, -1, row),
    ]
    into_signal = [
        *_activation(layer),
        *together * (step > 1),
        _reshape(outputs, 1, -1),
        _first_samples(f"+(1w,{growth})"),
    ]
    *back, last = chain("back", sums, result, into_signal, layer.origin)
    return [
        Layer("Split", signal, (source,), (signal, ruler), origin=layer.origin),
        *chain("cut", signal, rows, into_rows, layer.origin),
        *_convolved(layer, row, rows, sums),
        *back,
        replace(last, inputs=(*last.inputs, ruler)),
    ]


def _convolved(layer: Layer, row: int, rows: str, sums: str) -> list[Layer]:
    """Tap 0 of a row of four is in its second column, so that taps 3 and 7 begin their rows."""
    matrix, *bias = layer.weights
    taps, outputs = layer.setting(Conv.KERNEL_W), layer.setting(OUTPUTS)

    def new(kind: str, result: str, inputs: list[str], settings: dict[Any, object]) -> Layer:
        return Layer(kind, result, (*inputs,), (result,), as_written(settings), (), layer.origin)

    def convolution(result: str, source: str, places: np.ndarray, bias: list[Weight]) -> Layer:
        slot = Slot(matrix.slot.count // taps * places.size, is_tagged=True)
        part = Weight(lambda: matrix.values.reshape(-1, taps)[:, places].ravel(), slot)
        settings = {
            OUTPUTS: outputs, Conv.KERNEL_H: places.shape[0], Conv.KERNEL_W: places.shape[1],
            Conv.HAS_BIAS: len(bias), Conv.WEIGHT_COUNT: slot.count,
        }  # fmt: skip
        return replace(new("Convolution", result, [source], settings), weights=(part, *bias))

    windows = {"own": (0, -1, row - 3, row), "next": (1, _TO_THE_END, 0, row - 1)}
    windows |= {"gaps": (1, -1, 0, row)} if row > 3 else {}
    copies = tuple(f"{rows}_for_{name}" for name in windows)
    layers = [Layer("Split", copies[0], (rows,), copies, origin=layer.origin)]
    for copy, (name, (top, bottom, left, right)) in zip(copies, windows.items(), strict=True):
        ends = {Crop.STARTS: f"2,{top},{left}", Crop.ENDS: f"2,{bottom},{right}"}
        layers.append(new("Crop", f"{rows}_{name}", [copy], {**ends, Crop.AXES: "2,1,2"}))
    wide, nine = f"{rows}_wide", f"{sums}_nine" if row > 3 else sums
    layers.append(new("Concat", wide, [f"{rows}_own", f"{rows}_next"], {CONCAT_AXIS: 2}))
    square = convolution(nine, wide, row * np.arange(3)[:, None] + np.arange(3), bias)
    layers.append(replace(square, name=layer.name))
    if row > 3:
        layers.append(convolution(f"{sums}_two", f"{rows}_gaps", np.array([[3], [7]]), []))
        layers.append(new("BinaryOp", sums, [nine, f"{sums}_two"], {OPERATION: Binary.ADD}))
    return layers


def _reshape(channels: int, height: int, width: int) -> Step:
    return "Reshape", {Shape.W: width, Shape.H: height, Shape.C: channels}


def _first_samples(count: str) -> Step:
    formulas = {Crop.STARTS_FORMULA: "0", Crop.ENDS_FORMULA: count, Crop.AXES_FORMULA: "2"}
    return "Crop", {key: f'"{formula}"' for key, formula in formulas.items()}


def _activation(layer: Layer) -> list[Step]:
    slope = layer.settings.get(ACTIVATION_VALUES, "0.0").split(",")[-1]
    return [("ReLU", {RELU_SLOPE: slope})] if layer.setting(ACTIVATION) else []
