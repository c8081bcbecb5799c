"""Positions of extremes, sorting and selection. Of equal values, the first comes first."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.graph.marks import with_shortcut
from patcher.graph.sizes import example_of, is_fixed
from patcher.lowering.operands import along, axis, require_at_most, result_shape
from patcher.lowering.rules.gather import LARGEST_INDEX, gather_last
from patcher.lowering.rules.logic import below
from patcher.lowering.rules.selection import places_of_largest
from patcher.lowering.special_values import HUGE
from patcher.plugins import rule

aten = torch.ops.aten

NO_ARGMAX = "ncnn's ArgMax layer is not built"
NO_SORT = "ncnn cannot sort"
MOST_COMPARISONS = 1 << 26
_SORT_LIMIT = f"rows x length x length at most {MOST_COMPARISONS:,}; no NaN"
_RANKED_DIRECTLY = 128
_MOST_CANDIDATES = 512
_LEAST_COUNTED = 64  # for a smaller k, the groups leave few enough candidates to rank


def _first_largest(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The value and its place, with `dim` kept."""
    x, dim = torch.atleast_1d(x).float(), axis(x, dim)
    size = x.shape[dim]
    require_at_most(size, LARGEST_INDEX, "places along one axis")
    largest = x.amax(dim, keepdim=True)
    from_end = along(size - torch.arange(size), dim, x.ndim)
    # Should the row be all minus infinity, ncnn's amax matches nothing in it.
    found = ((1 - below(x, largest)) * from_end).amax(dim, keepdim=True)
    return largest, (size - found) * found.sign()


@rule(aten.argmax, why=NO_ARGMAX, limits="no NaN")
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return _first_largest(x, dim)[1].reshape(result_shape())


@rule(aten.argmin, why=NO_ARGMAX, limits="no NaN")
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(-x.float(), dim)


@rule(aten.max.dim, why=NO_ARGMAX, limits="no NaN")
def max_with_index(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [part.reshape(result_shape()) for part in _first_largest(x, dim)]


@rule(aten.min.dim, why=NO_ARGMAX, limits="no NaN")
def min_with_index(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [x.float().amin(dim).reshape(result_shape()), argmin(x, dim)]


def _ranks(x: Tensor) -> Tensor:
    """Each element's place in the descending order of the last axis, from all pairs."""
    size = x.shape[-1]
    require_at_most(x.numel() * size, MOST_COMPARISONS, "comparisons")
    places = torch.arange(size).float()
    # Positive where element j goes before element i: by its value, or else by its place.
    lead = (x[..., None, :] - x[..., :, None]).sign() * size + places[:, None] - places
    return lead.clamp(0, 1).sum(-1)


def _places_of(ranks: Tensor, wanted: Tensor) -> Tensor:
    """Where in the last axis each wanted rank stands."""
    return (_hits(ranks, wanted) * torch.arange(ranks.shape[-1])).sum(-1)


def _hits(ranks: Tensor, wanted: Tensor) -> Tensor:
    return (1 - (ranks[..., None, :] - wanted[:, None]).abs()).relu()


def _first_places(ranks: Tensor, k: int) -> Tensor:
    """Of the first k ranks. Many are matched by two digits, which a matrix product then pairs."""
    if not is_fixed(k) or k <= _RANKED_DIRECTLY:
        return _places_of(ranks, torch.arange(k))
    base = 1 << int(k).bit_length() // 2
    high = (ranks * (1 / base)).floor()
    rows = _hits(high, torch.arange(-(-k // base))) * torch.arange(ranks.shape[-1])
    return (rows @ _hits(ranks - high * base, torch.arange(base)).mT).flatten(-2)[..., :k]


def _largest(x: Tensor, k: int) -> Tensor:
    """The places of the k largest, in rising order.

    They lie in the k groups with the largest maxima, so a long axis shrinks fast.
    """
    size = x.shape[-1]
    is_counted = k >= _LEAST_COUNTED
    width = min(math.isqrt(size // k), size if is_counted else _MOST_CANDIDATES // k)
    if width < (4 if is_counted else 2) or size <= _RANKED_DIRECTLY:
        if size > _MOST_CANDIDATES:
            return places_of_largest(x, k)
        totals = (k - _ranks(x)).clamp(0, 1).cumsum(-1)
        return (torch.arange(1, k + 1)[:, None] - totals[..., None, :]).clamp(0, 1).sum(-1)
    if spare := -x.shape[-1] % width:  # halving leaves room below every value, minus infinity too
        x = F.pad((x * 0.5).clamp(min=-0.9 * HUGE), (0, spare), value=-HUGE)
    best = _largest(x.unflatten(-1, (-1, width)).amax(-1), k)
    candidates = (best[..., None] * width + torch.arange(width)).flatten(-2)
    return gather_last(candidates, _largest(gather_last(x, candidates), k))


def _top_places(x: Tensor, k: int) -> Tensor:
    """From the largest down."""
    size = x.shape[-1]
    if k == 1:
        return _first_largest(x, -1)[1]
    if not is_fixed(k) or example_of(size) <= max(_RANKED_DIRECTLY, 1.5 * k):
        return _first_places(_ranks(x), k)
    places = _largest(x, k) if is_fixed(size) else places_of_largest(x, k)
    return gather_last(places, _first_places(_ranks(gather_last(x, places)), k))


def _picked(x: Tensor, dim: int, find: Any) -> list[Tensor]:
    """The values and the places that `find` picks from the rows along `dim`."""
    rows = torch.atleast_1d(x).float().movedim(dim, -1)
    places = find(rows)
    return [t.movedim(-1, dim).reshape(result_shape()) for t in (gather_last(rows, places), places)]


@rule(
    aten.topk,
    why=NO_SORT,
    limits=f"rows x 3 x k x k at most {MOST_COMPARISONS:,}; no NaN",
)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *ordered: bool) -> list[Tensor]:
    def find(rows: Tensor) -> Tensor:
        rows = rows if largest else -rows
        if not is_fixed(k) or k == 1:
            return _top_places(rows, k)
        return with_shortcut("top", lambda rows: _top_places(rows, k), rows)

    return _picked(x, dim, find)


@rule(aten.sort, why=NO_SORT, limits=_SORT_LIMIT)
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Tensor]:
    def find(rows: Tensor) -> Tensor:
        return _first_places(_ranks(rows), rows.shape[-1])

    return _picked(x, dim, lambda rows: with_shortcut("sort", find, rows if descending else -rows))


@rule(aten.kthvalue, why=NO_SORT, limits=_SORT_LIMIT)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _picked(x, dim, lambda rows: _places_of(_ranks(-rows), torch.full((1,), k - 1)))


@rule(aten.median, why=NO_SORT, limits=_SORT_LIMIT)
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(x.flatten(), 0)[0]
    return kthvalue(x, (torch.atleast_1d(x).shape[dim] + 1) // 2, dim)


@rule(aten.nanmedian, why=NO_SORT, limits=_SORT_LIMIT.removesuffix("; no NaN"))
def nanmedian(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    def find(rows: Tensor) -> Tensor:
        missing = rows.isnan()
        middle = (((~missing).sum(-1, keepdim=True) - 1) // 2).clamp(min=0)
        is_middle = _ranks(-rows.masked_fill(missing, math.inf)) == middle
        return (is_middle * torch.arange(rows.shape[-1])).sum(-1, keepdim=True)

    return nanmedian(x.flatten(), 0)[0] if dim is None else _picked(x, dim, find)


@rule(aten.mode, why=NO_SORT, limits=_SORT_LIMIT)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    def find(rows: Tensor) -> Tensor:
        size = rows.shape[-1]
        counts = (rows[..., None, :] == rows[..., :, None]).sum(-1)
        # The commonest value, then the smallest, then its last place.
        return _first_largest(counts * size + _ranks(rows), -1)[1]

    return _picked(x, dim, find)


def _count_before(edges: Tensor, x: Tensor, right: bool) -> Tensor:
    require_at_most(x.numel() * edges.shape[-1], MOST_COMPARISONS, "comparisons")
    edges, x = edges if edges.ndim == 1 else edges.unsqueeze(-2), x.unsqueeze(-1)
    return (edges <= x if right else edges < x).sum(-1)


_SEARCH_LIMIT = f"values x edges at most {MOST_COMPARISONS:,}"


@rule(aten.searchsorted, why=NO_SORT, limits=_SEARCH_LIMIT)
def searchsorted(edges: Tensor, x: Any, right: bool = False, side: Any = None, **_: Any) -> Tensor:
    """Counting takes the edges in any order, so `sorter` changes nothing."""
    return _count_before(edges, torch.as_tensor(x), right or side == "right")


@rule(aten.bucketize, why=NO_SORT, limits=_SEARCH_LIMIT)
def bucketize(x: Any, edges: Tensor, right: bool = False, out_int32: bool = False) -> Tensor:
    return _count_before(edges, torch.as_tensor(x), right)


@rule(aten.histc, why="ncnn has no histogram", limits=_SEARCH_LIMIT)
def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    require_at_most(x.numel() * bins, MOST_COMPARISONS, "comparisons")
    x = x.flatten().float()
    if low == high:
        is_flat = x.amin() == x.amax()
        low, high = x.amin() - is_flat.float(), x.amax() + is_flat.float()
    place = torch.floor_divide((x - low) * bins, high - low).clamp(max=bins - 1)
    return ((place[:, None] == torch.arange(bins)) & ((x >= low) & (x <= high))[:, None]).sum(0)


@rule(aten.nonzero_static, why=NO_SORT, limits=_SEARCH_LIMIT)
def nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    seen = (x.flatten() != 0).cumsum(0)
    flat = _count_before(seen, torch.arange(size), right=True)
    places = [flat // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.ndim)]
    return torch.where((flat < x.numel())[:, None], torch.stack(places, 1), fill_value)
