"""Norms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import same_sizes
from patcher.onnx.operators.registry import reads
from patcher.onnx.operators.shapes import pad_sides

_PRECISION = ["stash_type"]


@reads("BatchNormalization", no_effect=["momentum"], limits="not in training mode")
def batch_norm(
    x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    return F.batch_norm(x, mean, variance, gain, bias, eps=epsilon)


@reads("InstanceNormalization")
def instance_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.group_norm(x, x.shape[1], gain, bias, epsilon)


@reads("GroupNormalization", no_effect=_PRECISION)
def group_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float, num_groups: int) -> Tensor:
    """Before opset 21, a group has one gain and one bias."""
    gain, bias = (v.repeat_interleave(x.shape[1] // v.shape[0]) for v in (gain, bias))
    return F.group_norm(x, num_groups, gain, bias, epsilon)


@reads("LayerNormalization", no_effect=_PRECISION)
def layer_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    outputs: int = 1,
) -> Any:
    shape = x.shape[axis:]
    if all(v is None or same_sizes(v.shape, shape) for v in (gain, bias)):
        y = F.layer_norm(x, shape, gain, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * gain + (0 if bias is None else bias)
    if outputs == 1:
        return y
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


@reads("RMSNormalization", "SimplifiedLayerNormalization", no_effect=_PRECISION)
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    if same_sizes(gain.shape, x.shape[axis:]):
        return F.rms_norm(x, x.shape[axis:], gain, epsilon)
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * gain


@reads("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return x / (norm + (norm == 0))


@reads("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    squares = pad_sides(x.square().flatten(2)[:, None], [(size - 1) // 2, 0], [size // 2, 0])
    means = F.avg_pool2d(squares, (size, 1), 1).reshape(x.shape)
    return x * (means * alpha + bias) ** -beta
