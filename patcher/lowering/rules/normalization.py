"""Norm layers, brought to the forms that ncnn has a layer for."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import is_empty, is_fixed
from patcher.lowering.operands import along, is_constant, result_types
from patcher.lowering.rules import alias

aten = torch.ops.aten


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if v is None else along(v, 1, x.ndim) for v in vectors]


def _or_neutral(size: int, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return (
        torch.ones(size) if weight is None else weight.flatten(),
        torch.zeros(size) if bias is None else bias.flatten(),
    )


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


@alias(aten.layer_norm)
def layer_norm(
    x: Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    rows, size = x.flatten(-len(shape)), math.prod(shape)
    if not is_fixed(size) or size == 1:  # ncnn's x * a - mean * a leaves a magnified remainder
        return _affine(_standardized(rows, [-1], eps).reshape(x.shape), weight, bias)
    if not is_constant(weight, bias):
        return _affine(layer_norm(x, shape, None, None, eps), weight, bias)
    weight, bias = (v.to(x.dtype) for v in _or_neutral(size, weight, bias))
    return F.layer_norm(rows, [size], weight, bias, eps).reshape(x.shape)


@alias(aten.rms_norm)
def rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Tensor:
    rows, size = x.flatten(-len(shape)), math.prod(shape)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    if not is_fixed(size):
        scaled = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
        return _affine(scaled.reshape(x.shape), weight, None)
    if not is_constant(weight):
        return rms_norm(x, shape, None, eps) * weight
    weight = _or_neutral(size, weight, None)[0].to(x.dtype)
    return F.rms_norm(rows, [size], weight, eps).reshape(x.shape)


@alias(aten.group_norm)
def group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    if not is_constant(weight, bias):
        return _affine(group_norm(x, groups, None, None, eps), *_per_channel(x, weight, bias))
    planes = x if 3 <= x.ndim <= 5 else x.reshape(*x.shape[:2], -1)
    weight, bias = (v.to(x.dtype) for v in _or_neutral(x.shape[1], weight, bias))
    return aten.group_norm(planes, groups, weight, bias, eps).reshape(x.shape)


@alias(aten.batch_norm)
def batch_norm(x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, training, _, eps = args[:7]
    if training:
        normal = _standardized(x, [0, *range(2, x.ndim)], eps)
    elif is_constant(weight, bias, mean, variance) and x.ndim <= 5:
        weight, bias = (v.to(x.dtype) for v in _or_neutral(x.shape[1], weight, bias))
        return aten.batch_norm(x, weight, bias, mean, variance, False, 0.1, eps, False)
    else:
        mean, variance = _per_channel(x, mean, variance)
        normal = (x - mean) * (variance + eps).rsqrt()
    return _affine(normal, *_per_channel(x, weight, bias))


@alias(aten.instance_norm)
def instance_norm(x: Tensor, *args: Any) -> Tensor:
    weight, bias, _, _, uses_own_statistics, _, eps = args[:7]
    if uses_own_statistics:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, *args)


# A decomposed program holds these forms, which also return statistics that it seldom uses.


def _with_statistics(y: Tensor, x: Tensor, dims: Any, eps: float) -> list[Tensor]:
    variance, mean = torch.var_mean(x, dims, correction=0)
    shape = result_types()[1].shape
    if is_empty(shape):
        return [y, *torch.empty(2, 0)]
    return [y, mean.reshape(shape), (variance + eps).rsqrt().reshape(shape)]


@alias(aten.native_layer_norm)
def layer_norm_with_statistics(x: Tensor, shape: list[int], *args: Any) -> list[Tensor]:
    return _with_statistics(layer_norm(x, shape, *args), x.flatten(-len(shape)), -1, args[2])


@alias(aten.native_group_norm)
def group_norm_with_statistics(x: Tensor, weight: Any, bias: Any, *args: Any) -> list[Tensor]:
    *_, groups, eps = args
    y = group_norm(x, groups, weight, bias, eps)
    return _with_statistics(y, x.reshape(x.shape[0], groups, -1), -1, eps)


@alias(aten.native_batch_norm, aten._native_batch_norm_legit_no_training)
def batch_norm_with_statistics(x: Tensor, *args: Any) -> list[Tensor]:
    weight, bias, mean, variance, *training, momentum, eps = args
    y = batch_norm(x, weight, bias, mean, variance, any(training), momentum, eps)
    return _with_statistics(y, x, [0, *range(2, x.ndim)], eps)
