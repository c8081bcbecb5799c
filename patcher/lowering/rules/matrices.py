"""Matrix products and distances."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.lowering.operands import is_constant, require_at_most, result_shape, with_rank
from patcher.lowering.rules import alias
from patcher.plugins import rule

aten = torch.ops.aten

MOST_DIFFERENCES = 1 << 26
_SQUARINGS, _TAYLOR_TERMS = 12, 10
LARGEST_EXPONENT_NORM = 2**_SQUARINGS


@alias(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if b.ndim == 2 and is_constant(b) and b.is_floating_point():
        return F.linear(a, b.T).reshape(result_shape())  # whose weights can be fp16
    if b.ndim == 2:
        a = a.flatten(0, -2)
    rank = max(a.ndim, b.ndim)
    return aten.matmul(with_rank(a, rank), with_rank(b, rank)).reshape(result_shape())


@alias(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.t()
    return product if bias is None else product + bias


def _accumulated(start: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    return product * alpha + start * beta if beta else product * alpha


@alias(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(start: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if b.ndim == 2 and start.shape == b.shape[1:] and is_constant(start, b):
        return F.linear(a, b.T if alpha == 1 else b.T * alpha, start * beta)
    return _accumulated(start, a @ b, beta, alpha)


@rule(aten.addbmm, why="pnnx does not convert addbmm")
def addbmm(start: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _accumulated(start, (a @ b).sum(0), beta, alpha)


@rule(
    aten._grouped_mm, why="the rows that each matrix gets depend on the values", limits="2-D by 3-D"
)
def grouped_matmul(
    x: Tensor, matrices: Tensor, ends: Tensor | None = None, *options: Any
) -> Tensor:
    if x.ndim != 2 or matrices.ndim != 3 or ends is None or any(o is not None for o in options):
        raise Unsupported("only rows times a stack of matrices, without a bias, is replaced")
    owner = (torch.arange(x.shape[0])[:, None] >= ends).sum(-1, keepdim=True)
    first, *others = ((x @ matrix) * (owner == index) for index, matrix in enumerate(matrices))
    return sum(others, first)


@rule(aten.bilinear, why="pnnx does not convert bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, _, width = weight.shape
    partial = F.linear(a, weight.transpose(1, 2).flatten(0, 1)).unflatten(-1, (outputs, width))
    product = (partial * b.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


@rule(
    aten.cdist, aten._cdist_forward,
    why="ncnn has no distances",
    limits=f"p=2, or at most {MOST_DIFFERENCES:,} coordinate differences",
)  # fmt: skip
def cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    differences = math.prod(result_shape()) * a.shape[-1]
    if p == 2 and compute_mode != 2 and max(a.shape[-2], b.shape[-2]) > 25:  # as PyTorch does
        squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
        return (squares - 2 * (a @ b.mT)).relu().sqrt()
    require_at_most(differences, MOST_DIFFERENCES, "coordinate differences")
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@rule(aten.pdist, aten._pdist_forward, why="ncnn has no distances")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


@rule(
    aten.linalg_matrix_exp,
    why="ncnn has no matrix exponential",
    limits=f"a norm of at most {LARGEST_EXPONENT_NORM:,}",
)
def matrix_exp(x: Tensor) -> Tensor:
    """Scaling and squaring, of exp(x) - 1 so that small terms are not lost beside the 1."""
    small = x / 2**_SQUARINGS
    excess = small / _TAYLOR_TERMS
    for term in range(_TAYLOR_TERMS - 1, 0, -1):
        excess = (small + small @ excess) / term
    for _ in range(_SQUARINGS):
        excess = 2 * excess + excess @ excess
    return excess + torch.eye(x.shape[-1])
