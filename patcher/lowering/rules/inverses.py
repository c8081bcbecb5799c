"""Inverses, solutions and determinants of small matrices, by Gauss-Jordan elimination."""

from typing import Any

import torch
from torch import Tensor

from patcher.lowering.operands import require_at_most, require_fixed, result_shape
from patcher.plugins import rule

aten = torch.ops.aten

_MOST_ROWS = 16
_WHY, _LIMIT = "ncnn has no linear algebra", f"at most {_MOST_ROWS} rows"


def _eliminated(matrix: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The solution for each column of `sides`, and the determinant.

    Each pivot is the largest of its column. Rows stay where they are, and are put in order last.
    """
    require_fixed(size := matrix.shape[-1])
    require_at_most(size, _MOST_ROWS, "rows")
    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    rows = torch.cat([x.float().expand(*batch, size, -1) for x in (matrix, sides)], -1)
    is_free, determinant, order = torch.ones(size, 1), torch.ones(()), []
    for step in range(size):
        column = rows[..., step : step + 1]
        place = (column.abs() * is_free + (is_free - 1)).argmax(-2, keepdim=True)
        is_pivot = (torch.arange(size)[:, None] == place).float()
        chosen = (rows * is_pivot).sum(-2, keepdim=True)
        pivot = chosen[..., step : step + 1]
        passed = (is_free * (torch.arange(size)[:, None] < place)).sum(-2, keepdim=True)
        determinant = determinant * pivot * (1 - 2 * (passed % 2))
        scaled = chosen / (pivot + (pivot == 0))  # a singular matrix has a determinant too
        rows = (rows - column * scaled) * (1 - is_pivot) + is_pivot * scaled
        is_free = is_free - is_pivot
        order.append(is_pivot)
    return torch.cat(order, -1).mT @ rows[..., size:], determinant


@rule(aten.linalg_inv, aten.inverse, why=_WHY, limits=_LIMIT)
def inverse(matrix: Tensor) -> Tensor:
    return _eliminated(matrix, torch.eye(matrix.shape[-1]))[0]


@rule(aten.linalg_solve, why=_WHY, limits=_LIMIT)
def solve(matrix: Tensor, sides: Tensor, left: Any = True) -> Tensor:
    if not left:
        return _eliminated(matrix.mT, sides.mT)[0].mT
    is_vector = sides.ndim == 1 or sides.shape == matrix.shape[:-1]
    return _eliminated(matrix, sides[..., None] if is_vector else sides)[0].reshape(result_shape())


@rule(aten.linalg_det, aten.det, why=_WHY, limits=_LIMIT)
def determinant(matrix: Tensor) -> Tensor:
    return _eliminated(matrix, torch.zeros(matrix.shape[-1], 1))[1].reshape(result_shape())
