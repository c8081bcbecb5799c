"""Judges results with what the captured graph knows: each part's scale, and where it is close."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import Program
from patcher.net.limits import scale_of
from patcher.verify.compare import Difference, Results, Shares, compare_all, fits
from patcher.verify.near_ties import NearTies, near_tie_nodes
from patcher.verify.rounding_noise import rounding_noise
from patcher.verify.scales import Scales

_SAME_IN_TORCH = 1e-4
_EXACT = 1e-9  # the scale of an integer, of which no tolerance makes a whole step
_ALL_BUT_ZERO = 1e-4
_NOISE_MARGIN = 8


class GraphJudge:
    """It runs the graph only where the verdict may depend on it, and once for each trial."""

    def __init__(self, captured: Program) -> None:
        self._program = captured
        self._known: dict[Hashable, tuple[Sequence[Tensor], Any]] = {}

    def differences(
        self,
        inputs: Sequence[Tensor],
        expected: Results,
        actual: Results,
        tolerance: float,
        floors: Sequence[float],
        floats_may_jump: bool,
    ) -> tuple[list[Difference], bool]:
        """For each output, and whether near-ties had to be forgiven."""
        if not len(expected) == len(actual) == len(floors) or not all(map(fits, expected, actual)):
            return compare_all(expected, actual, tolerance, floors), False
        actual = [got.reshape(want.shape) for want, got in zip(expected, actual, strict=True)]
        shares = self._shares(inputs, expected)
        found = compare_all(expected, actual, tolerance, floors, shares)
        for place, got in enumerate(actual):
            if not found[place].passes and self._is_noise(inputs, place, expected[place], got):
                found[place] = Difference(0, tolerance, "")
        if all(each.passes for each in found) or not self._near_tie_nodes:
            return found, False
        ties = self._near_ties(inputs, expected, tolerance, floors)
        if ties is None:
            return found, False
        scales = list(map(_scale_by_element, expected, floors, shares))
        nearest = ties.nearest(expected, actual, scales)
        settled = compare_all(nearest, actual, tolerance, floors, shares)
        pairs = [
            (old, new if floats_may_jump or want.dtype.kind != "f" else old)
            for old, new, want in zip(found, settled, expected, strict=True)
        ]
        is_forgiven = any(new.passes and not old.passes for old, new in pairs)
        return [old if old.passes else new for old, new in pairs], is_forgiven

    @cached_property
    def _scales(self) -> Scales:
        return Scales(self._program)

    @cached_property
    def _near_tie_nodes(self) -> list[Node]:
        return near_tie_nodes(self._program)

    def _once(self, question: Hashable, inputs: Sequence[Tensor], ask: Callable[[], Any]) -> Any:
        """None if the graph does not run on these inputs, as other ncnn files' model may not."""
        key = question, id(inputs)
        if key not in self._known:
            try:
                self._known[key] = inputs, ask()  # which keeps the id in use
            except (IndexError, RuntimeError):
                self._known[key] = inputs, None
        return self._known[key][1]

    def _shares(self, inputs: Sequence[Tensor], expected: Results) -> Shares:
        found = self._once("shares", inputs, lambda: self._scales.shares(inputs, expected)) or []
        by_place = dict(enumerate(found))
        return [
            shares if (shares := by_place.get(place)) is None or shares.shape == x.shape else None
            for place, x in enumerate(expected)
        ]

    def _near_ties(
        self, inputs: Sequence[Tensor], expected: Results, tolerance: float, floors: Sequence[float]
    ) -> NearTies | None:
        """The graph may speak for the model only where it agrees with it."""

        def ask() -> NearTies | None:
            ties = NearTies(self._program, self._near_tie_nodes, inputs, tolerance)
            own = ties.own.outputs
            if all(map(fits, expected, own)):
                own = ties.in_order_of(expected, [_scale_by_element(x, 0, None) for x in expected])
            differences = compare_all(expected, own, _SAME_IN_TORCH, floors)
            return ties if all(each.passes for each in differences) else None

        return self._once(tolerance, inputs, ask)

    def _is_noise(
        self, inputs: Sequence[Tensor], place: int, expected: np.ndarray, actual: np.ndarray
    ) -> bool:
        """Whether both are only what float32 leaves of a zero, as in `(x - x.mean()).sum()`."""
        largest = max(np.abs(x.astype(np.float64)).max(initial=0) for x in (expected, actual))
        if expected.dtype.kind != "f" or not largest < _ALL_BUT_ZERO:
            return False
        noise = self._once("noise", inputs, lambda: rounding_noise(self._program, inputs))
        return (
            bool(noise) and largest <= _NOISE_MARGIN * noise[place] < _NOISE_MARGIN * _ALL_BUT_ZERO
        )


def _scale_by_element(expected: np.ndarray, floor: float, shares: np.ndarray | None) -> np.ndarray:
    whole = max(scale_of(expected), floor) if expected.dtype.kind == "f" else _EXACT
    return np.broadcast_to(whole * (1 if shares is None else shares), expected.shape)
