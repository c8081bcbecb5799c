"""Activations, and softmax with its relatives."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import same_sizes
from patcher.onnx.operators.registry import reads, reads_each
from patcher.onnx.values import is_known

_SELU = 1.6732632, 1.0507010

reads_each(
    {
        "Relu": lambda x: x.relu(),
        "Sigmoid": lambda x: x.sigmoid(),
        "Softplus": lambda x: F.softplus(x),
        "Softsign": lambda x: F.softsign(x),
        "HardSwish": lambda x: F.hardswish(x),
        "Mish": lambda x: F.mish(x),
        "Gelu": lambda x, *, approximate: F.gelu(x, approximate=approximate),
        "Elu": lambda x, *, alpha: F.elu(x, alpha),
        "Celu": lambda x, *, alpha: F.celu(x, alpha),
        "LeakyRelu": lambda x, *, alpha: F.leaky_relu(x, alpha),
        "ThresholdedRelu": lambda x, *, alpha: F.threshold(x, alpha, 0),
    }
)


@reads("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return F.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


@reads("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    is_usual = math.dist((alpha, gamma), _SELU) < 1e-6
    return F.selu(x) if is_usual else F.elu(x, alpha) * gamma


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    """PyTorch's has a slope of one sixth."""
    return F.hardsigmoid(x * round(6 * alpha, 6) + (6 * beta - 3))


@reads("PRelu")
def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    shape = [*[1] * (x.ndim - slopes.ndim), *slopes.shape]
    is_by_channel = x.ndim > 1 and same_sizes([slopes.numel()], shape[1:2])
    if is_known(slopes) and x.is_floating_point() and is_by_channel:
        return F.prelu(x, slopes.flatten())
    return x.relu() + slopes * x.clamp(max=0)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    x = x.movedim(axis, -1)
    return (x.argmax(-1, keepdim=True) == torch.arange(x.shape[-1])).float().movedim(-1, axis)


def _along_an_axis(operator: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @reads(operator)
    def along(x: Tensor, *, axis: int) -> Tensor:
        return function(x, axis)

    @reads(operator, until=12)
    def from_axis_on(x: Tensor, *, axis: int) -> Tensor:
        return function(x.flatten(axis), -1).reshape(x.shape)


_along_an_axis("Softmax", torch.softmax)
_along_an_axis("LogSoftmax", torch.log_softmax)
_along_an_axis("Hardmax", _hardmax)
