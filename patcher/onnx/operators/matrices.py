"""Products of matrices."""

from itertools import combinations, permutations

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.onnx.operators.registry import reads
from patcher.onnx.values import is_known

_LARGEST_DETERMINANT = 5


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight.contiguous(), bias)


@reads("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    has_weights = is_known(b) and b.ndim == 2 and b.is_floating_point()
    return linear(a, b.T) if has_weights else a @ b


@reads("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    has_weights = is_known(b, c) and b.is_floating_point()
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if has_weights and (c is None or c.shape[:-1] in ((), (1,))):
        bias = None if c is None else (c.flatten() * beta).expand(b.shape[1]).contiguous()
        return linear(a, b.T if alpha == 1 else b.T * alpha, bias)
    product = a @ b if alpha == 1 else a @ b * alpha
    return (product if c is None or beta == 0 else product + c * beta).to(a.dtype)


@reads("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@reads("Det", limits=f"at most {_LARGEST_DETERMINANT} rows")
def determinant(x: Tensor) -> Tensor:
    """By Leibniz's formula, as ncnn cannot factorise."""
    if is_known(x):
        return torch.linalg.det(x)
    if (size := int(x.shape[-1])) > _LARGEST_DETERMINANT:
        raise Unsupported(f"its matrices have more than {_LARGEST_DETERMINANT} rows")
    orders = list(permutations(range(size)))
    signs = [(-1.0) ** sum(a > b for a, b in combinations(order, 2)) for order in orders]
    factors = x.flatten(-2)[..., torch.tensor(orders) + torch.arange(size) * size]
    return (factors.prod(-1) * torch.tensor(signs)).sum(-1)
