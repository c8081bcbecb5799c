"""Activations that pnnx leaves out, or that overflow in ncnn."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.lowering.operands import along, is_constant
from patcher.lowering.rules import alias
from patcher.lowering.rules.logic import below
from patcher.plugins import rule

aten = torch.ops.aten


def _softplus(x: Tensor) -> Tensor:
    """From 11 on, the curve is the line to within 2e-6 of it, and e^11 still fits fp16."""
    return torch.maximum(x, x.clamp(max=11).exp().log1p())


@rule(aten.softplus, why="ncnn's softplus is infinite above 88")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    smooth = _softplus(x * beta) / beta
    # From 15 on, the curve is the line to within float32.
    return smooth if threshold >= 15 else torch.where(x * beta > threshold, x, smooth)


@rule(aten.log_sigmoid, why="pnnx takes the log of a sigmoid, which underflows")
def log_sigmoid(x: Tensor) -> Tensor:
    return -_softplus(-x)


@alias(aten.relu6)
def relu6(x: Tensor) -> Tensor:
    return F.hardtanh(x, 0.0, 6.0)


@alias(aten.glu)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@alias(aten.prelu)
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if slopes.numel() == 1 and is_constant(slopes):
        return F.leaky_relu(x, slopes.item())
    slopes = slopes.reshape(()) if slopes.numel() == 1 else along(slopes, 1, x.ndim)
    return x.relu() + slopes * x.clamp(max=0)


@alias(aten.rrelu)
def rrelu(x: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False) -> Tensor:
    if training:
        raise Unsupported("it is in training mode")
    return F.leaky_relu(x, (low + high) / 2)


@alias(aten.softshrink)
def softshrink(x: Tensor, width: Any = 0.5) -> Tensor:
    return x - x.clamp(-width, width)


@alias(aten.hardshrink)
def hardshrink(x: Tensor, width: Any = 0.5) -> Tensor:
    return x * below(float(width), x.abs())
