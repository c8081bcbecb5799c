"""Folds constant gains and biases into the convolution or the matrix product beside them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from patcher.onnx.operators.matrices import linear
from patcher.onnx.operators.registry import Reader, reader_of
from patcher.onnx.steps import Plan, Step

_LINEAR = "linear"


@dataclass(frozen=True)
class _Affine:
    """`source * gain + bias`"""

    source: ir.Value
    gain: Tensor
    bias: Tensor


def fold_into_weights(plan: Plan) -> None:
    folder = _Folder(plan)
    for step in plan.steps:
        if _is_layer(step, plan):
            while folder.fold_next(step):
                pass
            while step.operator == "Conv" and folder.fold_previous(step):
                pass


def _is_layer(step: Step, plan: Plan) -> bool:
    """Whether it has constant weights. A MatMul that has becomes a linear layer."""
    if step.operator not in ("Conv", "ConvTranspose", "MatMul") or step.reader is None:
        return False
    if not all(value in plan.constants for value in step.inputs[1:]):
        return False
    weight = plan.constants[step.inputs[1]]
    if step.operator != "MatMul":
        return step.operator == "Conv" or step.attributes["group"] == 1
    if weight.ndim != 2 or not weight.is_floating_point():
        return False
    step.operator, step.reader = _LINEAR, Reader(linear)
    step.inputs[1] = plan.add_constant(weight.T)
    return True


class _Folder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._uses = Counter(plan.needs())
        self._users = {value: step for step in plan.steps for value in step.inputs}
        self._makers = {value: step for step in plan.steps for value in step.outputs}

    def fold_next(self, layer: Step) -> bool:
        result, (weight, bias) = layer.outputs[0], self._weights(layer)
        spatial = weight.ndim - 2
        user = self._users.get(result) if self._uses[result] == 1 else None
        if not (user and (affine := self._affine(user, spatial))):
            return False
        # Each must be one number, or one for each channel, and must add no axis.
        wanted = (1, len(bias), *[1] * spatial) if spatial else (len(bias),)
        for x in (affine.gain, affine.bias):
            sizes = zip(reversed(x.shape), reversed(wanted), strict=False)
            if x.ndim > len(wanted) or any(size not in (1, fitting) for size, fitting in sizes):
                return False
        gain = affine.gain.flatten()
        if (gain != 1).any():
            axis = int(layer.operator == "ConvTranspose")
            weight = (weight.movedim(axis, -1) * gain).movedim(-1, axis)
        self._set_weights(layer, weight, bias * gain + affine.bias.flatten())
        layer.outputs, user.outputs = user.outputs, []
        self._makers[layer.outputs[0]] = layer
        return True

    def fold_previous(self, conv: Step) -> bool:
        weight, bias = self._weights(conv)
        if not (affine := self._scalar_affine(conv.inputs[0], weight.ndim)):
            return False
        is_padded = any(conv.attributes.get("pads", ())) or "SAME" in conv.attributes["auto_pad"]
        if not (is_padded and affine.bias.any()):
            bias = bias + weight.flatten(1).sum(1) * affine.bias.item()
            self._set_weights(conv, weight * affine.gain.item(), bias)
            conv.inputs[0] = affine.source
            return True
        # The padding must not get the bias, which therefore stays. A gain can still pass it.
        before = self._scalar_affine(affine.source, weight.ndim)
        if before and affine.gain == 1 and before.bias == 0 and before.gain != 0:
            shift = self._makers[conv.inputs[0]]
            shift.operator, shift.reader = "Add", reader_of("Add")
            shift.inputs = [before.source, self._plan.add_constant(affine.bias / before.gain)]
            self._set_weights(conv, weight * before.gain.item(), bias)
        return False

    def _scalar_affine(self, value: Any, rank: int) -> _Affine | None:
        maker = self._makers.get(value) if self._uses[value] == 1 else None
        affine = self._affine(maker, 0) if maker and len(maker.inputs) == 2 else None
        if affine and all(x.numel() == 1 and x.ndim < rank for x in (affine.gain, affine.bias)):
            return affine
        return None

    def _affine(self, step: Step, spatial: int) -> _Affine | None:
        constants = [self._plan.constants.get(value) for value in step.inputs]
        given = [x for x in constants if x is not None and x.isfinite().all()]
        if step.reader is None or len(given) != len(constants) - 1 or len(step.outputs) != 1:
            return None
        place = next((index for index, x in enumerate(constants) if x is None), None)
        if place is None:
            return None
        source, one, zero = step.inputs[place], torch.ones(()), torch.zeros(())
        match step.operator, place:
            case "Identity", 0:
                return _Affine(source, one, zero)
            case "Add", _:
                return _Affine(source, one, given[0])
            case "Sub", 0:
                return _Affine(source, one, -given[0])
            case "Sub", 1:
                return _Affine(source, -one, given[0])
            case "Mul", _:
                return _Affine(source, given[0], zero)
            case "Div", 0 if given[0].all():
                return _Affine(source, 1 / given[0], zero)
            case "BatchNormalization", 0 if spatial:
                scale, shift, mean, variance = (x.reshape(-1, *[1] * spatial) for x in given)
                gain = scale / (variance + step.attributes["epsilon"]).sqrt()
                return _Affine(source, gain, shift - mean * gain)
        return None

    def _weights(self, layer: Step) -> tuple[Tensor, Tensor]:
        weight, *bias = (self._plan.constants[value] for value in layer.inputs[1:])
        channels = weight.shape[int(layer.operator == "ConvTranspose")]
        return weight, bias[0] if bias else torch.zeros(channels)

    def _set_weights(self, layer: Step, weight: Tensor, bias: Tensor) -> None:
        tensors = [weight, bias] if bias.any() else [weight]
        layer.inputs[1:] = [self._plan.add_constant(x) for x in tensors]
