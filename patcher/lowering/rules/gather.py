"""Reading by index. GridSample in nearest mode is ncnn's one layer that can do it at run time.

It copies values, so infinity and NaN survive, and its cost follows the size of the result.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.sizes import example_of, is_fixed, is_one
from patcher.lowering.operands import (
    axis,
    is_constant,
    require_at_most,
    result_shape,
    with_rank,
)
from patcher.lowering.simplify import unexpanded
from patcher.plugins import rule

aten = torch.ops.aten

NO_GATHER = "ncnn has no gather"
LONGEST_SIDE = 1 << 20  # float32 coordinates still hit every pixel, with a margin of 2
LARGEST_INDEX = 1 << 24
_FOLDED_WIDTH = 1 << 12
_MAY_GROW_TOO_LONG = 1 << 13  # in the example, as a sound's samples do
_MOST_SLICES = 16
_LIMIT = f"an axis of at most {LARGEST_INDEX:,}"


def _sample(planes: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """`planes[:, row, column]`, for indices that broadcast to two axes."""
    _, height, width = planes.shape
    require_at_most(height, LONGEST_SIDE, "rows in one lookup")
    require_at_most(width, LONGEST_SIDE, "columns in one lookup")
    x, y = ((i.float() * 2 + 1) / n - 1 for i, n in ((column, width), (row, height)))
    grid = x[..., None] * torch.tensor([1.0, 0]) + y[..., None] * torch.tensor([0, 1.0])
    taken = F.grid_sample(planes.float()[None], with_rank(grid, 4), "nearest", align_corners=False)
    return taken[0]


def take_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x` with axis `dim` replaced by the axes of `index`, whose values are not negative."""
    dim = axis(x, dim)
    shape, size = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]], x.shape[dim]
    if is_constant(index):
        flat = index.flatten().long()
        if is_constant(x):
            return x.index_select(dim, flat).reshape(shape)
        breaks = [0, *((flat.diff() != 1).nonzero().flatten() + 1).tolist(), len(flat)]
        if len(breaks) <= _MOST_SLICES + 1:
            parts = [x.narrow(dim, int(flat[a]), b - a) for a, b in pairwise(breaks)]
            return torch.cat(parts, dim).reshape(shape)
    rows, column = x.movedim(dim, -1).reshape(-1, 1, size), index.reshape(1, -1)
    row = torch.zeros(1, 1)
    if example_of(size) > (LONGEST_SIDE if is_fixed(size) else _MAY_GROW_TOO_LONG):
        require_at_most(size, LARGEST_INDEX, "places along one axis")
        height = size // _FOLDED_WIDTH + 2  # since PyTorch assumes that a size is not 1
        rows = F.pad(rows, (0, 2 * _FOLDED_WIDTH))[..., : height * _FOLDED_WIDTH]
        rows = rows.reshape(rows.shape[0], -1, _FOLDED_WIDTH)
        row, column = column // _FOLDED_WIDTH, column % _FOLDED_WIDTH
    taken = _sample(rows, row, column).reshape(*x.shape[:dim], *x.shape[dim + 1 :], index.numel())
    return taken.movedim(-1, dim).reshape(shape)


def gather_last(x: Tensor, index: Tensor) -> Tensor:
    """`gather` along the last axis, where the other axes of `index` may broadcast."""
    shape = [*x.shape[:-1], index.shape[-1]]
    index = unexpanded(index)
    own = [dim for dim in range(x.ndim - 1) if not is_one(index.shape[dim])]
    if not own:
        return take_along(x, -1, index.flatten()).expand(shape)
    order = [dim for dim in range(x.ndim - 1) if dim not in own] + own + [x.ndim - 1]
    rows, x = math.prod(x.shape[dim] for dim in own), x.permute(order)
    planes = x.reshape(-1, rows, x.shape[-1])
    taken = _sample(planes, torch.arange(rows)[:, None], index.reshape(rows, -1))
    restored = taken.reshape(*x.shape[:-1], index.shape[-1]).movedim(list(range(x.ndim)), order)
    return restored.expand(shape)


def choose(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`where`, by copying: nothing of the side not chosen gets through."""
    shape = torch.broadcast_shapes(mask.shape, a.shape, b.shape)
    width = shape[-1] if shape else 1
    if shape and is_fixed(*shape) and math.prod(shape[:-1]) * 2 > LONGEST_SIDE:
        width = math.prod(shape[-2:]) if math.prod(shape[-2:]) <= LONGEST_SIDE else width
    mask, a = (x.expand(shape).reshape(-1, width) for x in (mask, a))
    rows = mask.shape[0]
    own_row = torch.arange(rows)[:, None]
    if is_constant(b) and b.numel() == 1:  # one row of it will do
        b, row = b.reshape(1, 1).expand(1, width), mask * (own_row + 1)
    else:
        b, row = b.expand(shape).reshape(-1, width), mask * rows + own_row
    return _sample(torch.cat([b, a])[None], row, torch.arange(width)).reshape(shape)


def from_start(index: Tensor, size: int) -> Tensor:
    """Counts negative indices from the end."""
    return index + (index < 0) * size


@rule(aten.index_select, why=NO_GATHER, limits=_LIMIT)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take_along(torch.atleast_1d(x), dim, index).reshape(result_shape())


@rule(aten.embedding, why="ncnn's Embed needs a constant table", limits=_LIMIT)
def embedding(table: Tensor, ids: Tensor, *training_options: Any) -> Tensor:
    return aten.embedding(table, ids) if is_constant(table) else take_along(table, 0, ids)


@rule(aten.gather, why=NO_GATHER, limits=f"axes of at most {LONGEST_SIDE:,}")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    x, index = torch.atleast_1d(x), torch.atleast_1d(index)
    dim, small = axis(x, dim), unexpanded(index)
    for other in set(range(x.ndim)) - {dim}:
        x = x.narrow(other, 0, index.shape[other])
    taken = gather_last(x.movedim(dim, -1), small.movedim(dim, -1)).movedim(-1, dim)
    return taken.expand(index.shape).reshape(result_shape())


@rule(aten.take, why=NO_GATHER, limits=_LIMIT)
def take(x: Tensor, index: Tensor) -> Tensor:
    return take_along(x.flatten(), 0, from_start(index, x.numel()))


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, why=NO_GATHER, limits=_LIMIT)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    dims, flat = flat_index(x, indices)
    place = result_place(dims)
    x = x.movedim(dims, list(range(place, place + len(dims))))
    return take_along(x.flatten(place, place + len(dims) - 1), place, flat)


def flat_index(x: Tensor, indices: list[Tensor | None]) -> tuple[list[int], Tensor]:
    """The axes that are indexed, and one index into them once they are merged."""
    spelt_out: list[Tensor | None] = []
    for item in indices:
        is_mask = item is not None and item.dtype in (torch.bool, torch.uint8)
        spelt_out += item.nonzero().unbind(1) if item is not None and is_mask else [item]
    dims, flat = [], torch.tensor(0)
    for dim, item in enumerate(spelt_out):
        if item is not None:
            dims.append(dim)
            flat = flat * x.shape[dim] + from_start(item, x.shape[dim])
    return dims, flat


def result_place(dims: list[int]) -> int:
    """As in NumPy, the index's axes stand where neighbouring indexed axes stood, else in front."""
    return dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
