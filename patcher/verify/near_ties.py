"""The other answers that a model would give, were its values off by less than the tolerance.

A rounding, a comparison, `argmax` and `topk` turn the least error into a whole step. The graph is
run again with each of them tipped the other way wherever it was close.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import Compute, computer, run_nodes, values_of
from patcher.graph.exactness import COMPARISONS, exact_nodes, families, is_float, is_rounding
from patcher.graph.ir import Program, family_of, leaves
from patcher.graph.operators import named_arguments
from patcher.verify.compare import Results, gaps_of
from patcher.verify.distance import ordinary_scale

aten = torch.ops.aten

_ORDERINGS = families("topk sort argsort")
_EXTREMES = {aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim}
_RUNNERS_UP = 3
_MOST_CHOICES = 3  # the last ones, for a network may route its tokens in every block


@dataclass(frozen=True)
class Answer:
    outputs: list[np.ndarray]
    keys: np.ndarray | None  # the values by which the last `topk` or `sort` put its rows in order
    is_reordered: bool


def near_tie_nodes(program: Program) -> list[Node]:
    """The steps and choices whose operand has an error to begin with."""
    exact = exact_nodes(program)
    return [
        node
        for node in program.live_nodes()
        if (_is_choice(node) or is_rounding(node) or family_of(node) in COMPARISONS)
        and any(x not in exact and is_float(x) for x in node.all_input_nodes)
    ]


class NearTies:
    """For one set of inputs. Only what follows from `nodes` is run more than once."""

    def __init__(
        self, program: Program, nodes: Sequence[Node], inputs: Sequence[Tensor], tolerance: float
    ) -> None:
        self._program, self._tolerance = program, tolerance
        self._plain = computer(program, inputs)
        self._steps = [node for node in nodes if not _is_choice(node)]
        self._choices = [node for node in nodes if _is_choice(node)][-_MOST_CHOICES:]
        self._ordering = next((x for x in self._choices[::-1] if family_of(x) in _ORDERINGS), None)
        self._reach = 0.0  # of a near-tie in the ordering
        later = set(nodes)
        for node in (live := program.live_nodes()):
            if later.intersection(node.all_input_nodes):
                later.add(node)
        read = {x for node in later for x in node.all_input_nodes} | set(program.outputs)
        self._given = dict(values_of(program, inputs, read - later))
        self._nodes = [node for node in live if node in later or node in self._given]
        self._is_filtered = any(
            user.meta.get("has_padding") for node in later for user in node.users
        )
        self._key_place: int | None = None  # after a filter such as nms, only an output has them
        self.follows = [output in later for output in program.outputs]
        self.own = self._answer({})
        self._has_rows = self.own.keys is not None and self.own.keys.shape[-1] > 1

    def nearest(self, expected: Results, actual: Results, scales: Results) -> list[np.ndarray]:
        """`expected`, with each element or row that `actual` has from another answer replaced."""
        nearest = [x.copy() for x in expected]
        for answer in self._others:
            if self._has_rows and answer.is_reordered:
                continue  # its rows count only as wholes
            for best, other, got in zip(nearest, answer.outputs, actual, strict=True):
                np.copyto(best, other, "unsafe", gaps_of(other, got) < gaps_of(best, got))
        if self._has_rows:
            self._reorder(nearest, actual, scales)
        return nearest

    def in_order_of(self, outputs: Results, scales: Results) -> list[np.ndarray]:
        """The graph's own answer, with its rows of near-equal keys in the order that these have."""
        own = [x.copy() for x in self.own.outputs]
        if self._has_rows:
            self._reorder(own, outputs, scales)
        return own

    @cached_property
    def _others(self) -> list[Answer]:
        changes: list[dict[Node, Compute]] = [
            dict.fromkeys(self._steps, partial(self._tipped, side))
            for side in ((-1, 1) if self._steps else ())
        ]
        for node in self._choices:
            pages = [1] if family_of(node) in _ORDERINGS else range(1, 1 + _RUNNERS_UP)
            changes += [{node: partial(self._runners_up, page)} for page in pages]
        return list(self._answers(changes))

    def _answers(self, changes: list[dict[Node, Compute]]) -> Iterator[Answer]:
        for change in changes:
            try:
                yield self._answer(change)
            except (IndexError, RuntimeError):  # the other way leads past the end of a table
                continue

    def _answer(self, changed: dict[Node, Compute]) -> Answer:
        keys = None

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            nonlocal keys
            if node in self._given:
                return self._given[node]
            result = changed.get(node, self._plain)(node, args, kwargs)
            if node is self._ordering and args[0].ndim:
                dim = named_arguments(node.target, args, kwargs)["dim"]
                keys = args[0].gather(dim, _places(result)).movedim(dim, -1).float().numpy()
                self._reach = self._reach or self._slack(args[0])
            return result

        wanted = set(self._program.outputs)
        is_reordered = any(family_of(node) in _ORDERINGS for node in changed)
        found = {node: x for node, x in run_nodes(self._nodes, compute) if node in wanted}
        outputs = [_as_array(found[node]) for node in self._program.outputs]
        if keys is not None and self._is_filtered and not changed:
            self._key_place = next((n for n, x in enumerate(outputs) if _is_ranking(x)), None)
        if self._key_place is not None:
            keys = outputs[self._key_place]
        return Answer(outputs, keys, is_reordered)

    def _slack(self, x: Tensor) -> float:
        return self._tolerance * ordinary_scale(_as_array(x))

    def _tipped(self, side: int, node: Node, args: Any, kwargs: Any) -> Any:
        """A rounding moves by one level at most."""
        x, *rest = args
        slack = min(self._slack(x), 1) if is_rounding(node) else self._slack(x)
        # An exact zero comes from a ReLU or a mask, and the ends of a range from a clamp.
        moved = torch.where(x == 0, x, x + side * slack)
        if not is_rounding(node):
            return self._plain(node, (moved, *rest), kwargs)
        moved = moved.clamp(x.min().floor(), x.max().ceil())
        own, other = (self._plain(node, (each, *rest), kwargs) for each in (x, moved))
        is_two_away = (other.double() - own.double()).abs() == 2  # from a half, to the even number
        return torch.where(is_two_away, own + side, other)

    def _runners_up(self, page: int, node: Node, args: Any, kwargs: Any) -> Any:
        """The choice with each place taken by one from further down, if that is close enough."""
        result = self._plain(node, args, kwargs)
        options = named_arguments(node.target, args, kwargs)
        x, dim = (args[0].flatten(), 0) if options["dim"] is None else (args[0], options["dim"])
        is_least = family_of(node) in (aten.argmin, aten.min) or not options.get("largest", True)
        rows = torch.atleast_1d(-x if is_least else x).movedim(dim, -1)
        if family_of(node) in (aten.sort, aten.argsort) or not (k := options.get("k", 1)):
            return result
        values, places = rows.topk(min((page + 1) * k, rows.shape[-1]))
        further = (torch.arange(k) + page * k).clamp(max=values.shape[-1] - 1)
        is_close = values[..., k - 1 : k] - values[..., further] <= self._slack(x)
        places = torch.where(is_close, places[..., further], places[..., :k]).movedim(-1, dim)
        parts = torch.atleast_1d(x).gather(dim, places), places
        values, places = (part.reshape(_places(result).shape) for part in parts)
        return places if isinstance(result, Tensor) else (values, places)

    def _reorder(self, nearest: list[np.ndarray], actual: Results, scales: Results) -> None:
        """Rows may trade places with those of near-equal keys, in all outputs at once."""
        assert self.own.keys is not None
        shape = self.own.keys.shape
        pool = [self.own, *(x for x in self._others if x.keys is not None)]
        ranked = [
            place
            for place, output in enumerate(nearest)
            if self.follows[place] and _rows(output, shape) is not None
        ]
        if not ranked:
            return

        def table(outputs: Results) -> np.ndarray:
            rows: Any = (_rows(outputs[place], shape) for place in ranked)
            return np.concatenate(
                [x.reshape(-1, shape[-1], x[(0,) * len(shape)].size) for x in rows], 2
            )

        candidates = np.concatenate([table(answer.outputs) for answer in pool], 1)
        keys = np.concatenate(
            [np.reshape(np.asarray(answer.keys), (-1, shape[-1])) for answer in pool], 1
        )
        best, got, scale = table(nearest).astype(np.float64), table(actual), table(scales)
        for lists in zip(best, got, scale, candidates, keys, strict=True):
            self._match(*lists)
        for place in ranked:
            rows: Any = _rows(nearest[place], shape)
            width = rows[(0,) * len(shape)].size
            rows[...], best = best[..., :width].reshape(rows.shape), best[..., width:]

    def _match(
        self, best: np.ndarray, got: np.ndarray, scale: np.ndarray, pool: Any, keys: np.ndarray
    ) -> None:
        """One list of rows. The model's own come first in `pool`, and none may be used twice."""
        count = len(best)
        is_free = np.zeros(len(pool), bool)
        is_free[np.unique(np.c_[pool, keys], axis=0, return_index=True)[1]] = is_free[:count] = True
        is_right = (gaps_of(pool[:count], got) <= self._tolerance * scale).all(1)
        is_free[:count] &= ~is_right
        best[is_right] = pool[:count][is_right]  # the graph may break a tie unlike the model
        for row in np.flatnonzero(~is_right):
            near = np.flatnonzero(is_free & (gaps_of(keys, keys[row]) <= self._reach))
            errors = (gaps_of(pool[near], got[row]) / scale[row]).max(1)
            if near.size and errors.min() <= self._tolerance:
                chosen = near[errors.argmin()]
                best[row], is_free[chosen] = pool[chosen], False


def _is_choice(node: Node) -> bool:
    return node.target in _EXTREMES or family_of(node) in _ORDERINGS


def _is_ranking(output: np.ndarray) -> bool:
    if output.ndim != 1 or output.dtype.kind != "f":
        return False
    real = np.trim_zeros(output, "b")
    return real.size > 1 and bool((np.diff(real) <= 0).all())


def _places(result: Any) -> Tensor:
    return list(leaves(result))[-1]


def _as_array(x: Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).numpy(force=True)


def _rows(output: np.ndarray, keys: tuple[int, ...]) -> np.ndarray | None:
    """A view of `output` whose first axes are those of the keys, if it has them."""
    lists, count = [size for size in keys[:-1] if size != 1], keys[-1]
    view = output.squeeze()
    for dim in range(view.ndim):
        others = view.shape[:dim] + view.shape[dim + 1 :]
        if view.shape[dim] == count and list(others[: len(lists)]) == lists:
            ones = [axis for axis, size in enumerate(keys[:-1]) if size == 1]
            return np.expand_dims(np.moveaxis(view, dim, len(lists)), ones)
    return None
