"""Constants, ranges, shapes and noise."""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import as_number, as_tensor, from_numbers, is_known, known, torch_dtype

_NOISE: dict[str, Any] = {"is_random": True, "no_effect": ["seed", "dtype"]}


@reads("Constant", limits="numbers")
def constant(
    *,
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float)


@reads("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


@reads("Shape")
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return from_numbers(list(x.shape[start:end]))


@reads("Size")
def size_of(x: Any) -> Any:
    return from_numbers(math.prod(x.shape))


@reads("Range", no_effect=["stash_type"], limits="as long as the examples suggest")
def number_range(*operands: Any) -> Any:
    if any(isinstance(x, Tensor) and not is_known(x) for x in operands):
        start, limit, delta = (as_tensor(x).reshape(()) for x in operands)
        is_whole = not start.is_floating_point() and is_known(operands[2]) and delta == 1
        length = (limit - start if is_whole else -((start - limit) // delta)).long().clamp(min=0)
        return torch.arange(length.item()) * delta + start
    start, limit, delta = bounds = [as_number(x) for x in operands]
    if all(isinstance(n, int | torch.SymInt) for n in bounds):
        is_empty = is_fixed(*bounds) and (limit - start) * delta <= 0
        return torch.arange(0) if is_empty else torch.arange(*bounds)
    steps = math.ceil((limit - start) / delta)
    return torch.arange(max(steps, 0) if is_fixed(steps) else steps).float() * delta + start


@reads("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    eye = (rows[:, None] + k == columns).to(torch_dtype(dtype) if dtype else x.dtype)
    return known(eye) if is_fixed(*x.shape) else eye


@reads("RandomNormal", **_NOISE)
def normal(*, shape: Any, mean: float, scale: float) -> Tensor:
    return torch.randn(shape) * scale + mean


@reads("RandomNormalLike", **_NOISE)
def normal_like(x: Tensor, *, mean: float, scale: float) -> Tensor:
    return normal(shape=x.shape, mean=mean, scale=scale)


@reads("RandomUniform", **_NOISE)
def uniform(*, shape: Any, low: float, high: float) -> Tensor:
    return torch.rand(shape) * (high - low) + low


@reads("RandomUniformLike", **_NOISE)
def uniform_like(x: Tensor, *, low: float, high: float) -> Tensor:
    return uniform(shape=x.shape, low=low, high=high)


@reads("Bernoulli", is_random=True, no_effect=["seed"])
def bernoulli(x: Tensor, *, dtype: int | None = None) -> Tensor:
    return (torch.rand(x.shape) < x).to(torch_dtype(dtype) if dtype else x.dtype)


@reads("Multinomial", is_random=True, no_effect=["seed"])
def multinomial(logits: Tensor, *, dtype: int, sample_size: int) -> Tensor:
    edges = logits.softmax(1).cumsum(1)[:, None, :-1]
    return (
        (edges <= torch.rand(logits.shape[0], sample_size)[..., None]).sum(2).to(torch_dtype(dtype))
    )
