"""The order in which layers move to a more exact form, and at last back to float."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from patcher.net.layers import Layer
from patcher.net.precision import Form

_TIME_AGAINST_SIZE = 0.1  # a tenth more time weighs as much as a hundredth more bytes
_MOST_IN_FLOAT = 0.5  # of the weights; beyond that the files are hardly quantised


@dataclass(frozen=True)
class Candidate:
    layer: Layer
    forms: Sequence[Form]
    harms: Sequence[float]  # of each form: the noise that it alone adds to the outputs
    work: int  # multiply-adds


class Ladder:
    """Each step removes the most harm for what it costs. A position is a number of steps taken."""

    def __init__(self, candidates: Sequence[Candidate], bytes_a_float: int) -> None:
        self._candidates = {each.layer.name: each for each in candidates}
        weights = {name: x.layer.weights[0].slot.count for name, x in self._candidates.items()}
        size, work = sum(weights.values()), max(sum(each.work for each in candidates), 1)
        ranked = []
        for name, each in self._candidates.items():
            rungs = [(form.stored_bytes, form.slowness) for form in each.forms]
            rungs.append((weights[name] * bytes_a_float, 1))
            costs = [b / size + _TIME_AGAINST_SIZE * slow * each.work / work for b, slow in rungs]
            harms, worth = [*each.harms, 0], math.inf
            for rung in range(len(each.forms)):
                gains = (
                    (harms[rung] - harms[r]) / max(costs[r] - costs[rung], 1e-9)
                    for r in range(rung + 1, len(harms))
                )
                worth = min(worth, max(gains))
                ranked.append((-worth, rung, name))
        self._steps, in_float = [], 0
        for _, rung, name in sorted(ranked):
            added = weights[name] if rung == len(self._candidates[name].forms) - 1 else 0
            if in_float + added <= _MOST_IN_FLOAT * size:
                self._steps.append(name)
                in_float += added

    def forms_at(self, position: int) -> dict[str, Form]:
        return {n: self._candidates[n].forms[rung] for n, rung in self._rungs(position).items()}

    def harms_at(self, position: int) -> dict[str, float]:
        return {n: self._candidates[n].harms[rung] for n, rung in self._rungs(position).items()}

    def after(self, position: int, share: float) -> int | None:
        """The first position that should leave at most this share of the harm, or the last one."""
        wanted = share * sum(self.harms_at(position).values())
        later = range(position + 1, len(self._steps) + 1)
        return next(
            (p for p in later if p == later[-1] or sum(self.harms_at(p).values()) <= wanted), None
        )

    def _rungs(self, position: int) -> Mapping[str, int]:
        rungs = dict.fromkeys(self._candidates, 0)
        for name in self._steps[:position]:
            rungs[name] += 1
        return {
            name: rung for name, rung in rungs.items() if rung < len(self._candidates[name].forms)
        }
