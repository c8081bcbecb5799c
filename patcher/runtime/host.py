"""The functions that a schedule may run between graphs. They move values and count them."""

from collections.abc import Iterator, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from .errors import UsageError
from .formulas import evaluate_formula
from .texts import Text


class Unmet(UsageError):
    """The inputs break something that a path takes for granted."""

    def __init__(self, claim: str) -> None:
        super().__init__(f"the files assume that {claim}\nThese inputs break that.")
        self.claim = claim


class _Canvas(np.ndarray):
    """An array that `put` made, and so may write to again."""


def _formula(*given: Any) -> Any:
    """The last one is the formula, in which the others are a, b, c and so on."""
    return evaluate_formula(given[-1], dict(zip(ascii_lowercase, given[:-1], strict=False)))


def _require(*given: Any) -> tuple[()]:
    if not _formula(*given[:-1]):
        raise Unmet(given[-1])
    return ()


def _along(x: np.ndarray, axis: int, *place: Any) -> tuple[Any, ...]:
    """`place` is one index, or the start, the end and the step of a slice."""
    return *[slice(None)] * (axis % x.ndim), slice(*place) if len(place) > 1 else place[0]


def _put(x: np.ndarray, values: np.ndarray, *where: Any) -> np.ndarray:
    """The last of `where` says that no later step reads `x`."""
    *place, is_spent = where
    canvas = x if is_spent and isinstance(x, _Canvas) else np.array(x).view(_Canvas)
    canvas[_along(x, *place)] = values
    return canvas


def _picks(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _scatter(x: np.ndarray, values: np.ndarray, adds: bool, *indices: Any) -> np.ndarray:
    result = np.array(x)
    if adds:
        np.add.at(result, _picks(indices), values)
    else:
        result[_picks(indices)] = values
    return result


def _flat(parts: Sequence[Any]) -> Iterator[np.ndarray]:
    for part in parts:
        yield from _flat(part) if isinstance(part, list) else [part]


def _concat(axis: int, dtype: str, *parts: Any) -> np.ndarray:
    """As in PyTorch, an empty vector goes with any shape."""
    arrays = [*_flat(parts)]
    return np.concatenate([x for x in arrays if x.shape != (0,)] or arrays, axis).astype(dtype)


def _sort(x: np.ndarray, axis: int, is_falling: bool, count: int | None) -> tuple[Any, Any]:
    """Of equal values, the first comes first."""
    if count is not None and count > x.shape[axis]:
        raise ValueError(f"{count} values are wanted of {x.shape[axis]}")
    order = np.argsort(np.flip(x, axis) if is_falling else x, axis, "stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if is_falling else order
    order = order[_along(order, axis, 0, count)]
    return np.take_along_axis(x, order, axis), order


def _runs(x: np.ndarray, sorts: bool) -> tuple[np.ndarray, ...]:
    """The distinct values, each element's place among them, and how often each occurs."""
    if sorts:
        values, places, counts = np.unique(x, return_inverse=True, return_counts=True)
        return values, places.reshape(x.shape), counts
    is_new = np.ones(x.size, bool)
    is_new[1:] = x.ravel()[1:] != x.ravel()[:-1]
    places = is_new.cumsum() - 1
    return x.ravel()[is_new], places.reshape(x.shape), np.bincount(places)


def _histogram(x: np.ndarray, weights: np.ndarray | None, least: int) -> np.ndarray:
    return np.bincount(x, weights, least).astype(np.int64 if weights is None else weights.dtype)


def _nms(boxes: np.ndarray, scores: np.ndarray, most_overlap: float) -> np.ndarray:
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    order = _sort(scores, 0, True, None)[1]
    while order.size:
        best, order = order[0], order[1:]
        kept.append(best)
        low = np.maximum(boxes[best, :2], boxes[order, :2])
        shared = (np.minimum(boxes[best, 2:], boxes[order, 2:]) - low).clip(0).prod(1)
        with np.errstate(invalid="ignore", divide="ignore"):
            order = order[~(shared / (areas[best] + areas[order] - shared) > most_overlap)]
    return np.array(kept, np.int64)


# A function with several results gives a tuple. The interpreter adds `draw` and `tokenize`.
FUNCTIONS: dict[str, Any] = {
    "same": lambda *values: values,
    "formula": _formula,
    "require": _require,
    "size": lambda x, axis: x.shape[axis],
    "length": lambda size, *bounds: len(range(size)[slice(*bounds)]),
    "count": lambda x: int(np.count_nonzero(x)),
    "read": lambda x: tuple(x.ravel().tolist()),
    "full": lambda value, *rest: np.full(rest[:-1], value, rest[-1]),
    "take": lambda x, *place: np.array(x[_along(x, *place)]),
    "put": _put,
    "index": lambda x, *indices: np.array(x[_picks(indices)]),
    "scatter": _scatter,
    "concat": lambda axis, *rest: _concat(axis, rest[-1], *rest[:-1]),
    "stack": lambda axis, *rest: np.stack([*_flat(rest[:-1])], axis).astype(rest[-1]),
    "repeat": lambda x, times, axis: np.repeat(np.asarray(x), times, axis),
    "pairs": lambda z: np.stack([z.real, z.imag], -1),
    "complex": lambda x: x[..., 0] + 1j * x[..., 1],
    "nonzero": np.argwhere,
    "sort": _sort,
    "search": lambda rows, x, right: np.searchsorted(rows, x, "right" if right else "left"),
    "unique": _runs,
    "histogram": _histogram,
    "nms": _nms,
    "unread": Text.unread,
    "extend": lambda text, logits: text.extend(logits[0]),
}
