"""The k largest of a long row, found by counting. That costs a few hundred passes over the row,
where comparing all pairs costs one for each element."""

import math

import torch
from torch import Tensor

from patcher.counts.places import owners
from patcher.graph.sizes import is_fixed, is_one
from patcher.lowering.rules.gather import LARGEST_INDEX, take_along
from patcher.lowering.rules.logic import below

_POWERS = 2.0 ** torch.arange(-100, 127, dtype=torch.float64)  # smaller steps could be flushed
_EDGES = torch.cat([-_POWERS.flip(0), torch.zeros(1), _POWERS]).float()
_EDGE_DIGITS = (22, 21)
_MANTISSA_DIGITS = (16, 16, 16, 16, 16, 8)  # 23 bits, so that every threshold is exact


def _reached(x: Tensor, thresholds: Tensor, k: int) -> Tensor:
    """How many of the rising thresholds at least k elements reach."""
    short = below(x[..., None, :], thresholds[..., None]).sum(-1)
    return (x.shape[-1] - k + 1 - short).clamp(0, 1).sum(-1, keepdim=True)


def _around_kth(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Two neighbouring floats: k elements reach the first, and fewer the second."""
    coarse, fine = _EDGE_DIGITS
    edges = torch.cat([_EDGES, _EDGES[-1].expand(coarse * fine + 1 - len(_EDGES))])
    edge = _reached(x, edges[fine:-1:fine], k) * fine
    edge = edge + _reached(x, take_along(edges, 0, edge + torch.arange(1, fine)), k)
    low, step = take_along(edges, 0, edge), take_along(edges.diff(), 0, edge)
    for base in _MANTISSA_DIGITS:
        step = step * (1 / base)
        low = low + step * _reached(x, low + step * torch.arange(1, base), k)
    return low, low + step


def places_of_largest(x: Tensor, k: int) -> Tensor:
    """In rising order of place. Of equal values, the first are taken."""
    x = (x * 0.125).clamp(0.75 * float(_EDGES[0]), 0.75 * float(_EDGES[-1]))
    low, high = _around_kth(x, k)
    is_less = below(x, high)
    above, equal = (1 - is_less).cumsum(-1), (is_less - below(x, low)).cumsum(-1)
    totals = (above + torch.minimum(equal, k - above[..., -1:])).long()
    if (is_fixed(*x.shape) and x.numel() < LARGEST_INDEX) or all(
        map(is_one, x.shape[:-1])
    ):  # all rows as one
        rows = torch.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1)
        places = owners((totals + rows * k).flatten(), rows.numel() * k)
        return (places.reshape(*x.shape[:-1], k) - rows * x.shape[-1]).float()
    return below(totals[..., None, :], torch.arange(1, k + 1)[:, None]).sum(-1)
