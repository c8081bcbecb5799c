"""Beam search, by transformers' rules. The beams take turns in the decoder."""

from dataclasses import dataclass, replace

import numpy as np

from .caches import Cache
from .prompts import Prompt
from .sampling import candidates, log_chances
from .texts import Chosen, Request


@dataclass(frozen=True)
class _Beam:
    new: list[int]
    score: float
    cache: Cache


class Searched(Chosen):
    """Its tokens are known only when the search is over."""

    def __init__(self, prompt: Prompt, cache: Cache, request: Request) -> None:
        super().__init__(prompt, cache, request)
        self._beams, self._finished = [_Beam([], 0, cache)], list[_Beam]()
        self._totals: list[np.ndarray] = []  # for each beam that has had its turn, by token
        self._width = request.settings.num_beams

    def _choose(self, logits: np.ndarray) -> bool:
        beam = self._beams[turn := len(self._totals)]
        self._beams[turn] = replace(beam, cache=self.cache)
        self._totals.append(self._narrowed(self.scores(log_chances(logits), beam.new)) + beam.score)
        if len(self._totals) == len(self._beams):
            self._advance()
            if self._is_settled():
                self.new += self._finished[0].new if self._finished else []
                return True
        beam = self._beams[len(self._totals)]
        self.ids, self.cache = [*self.prompt.ids, *beam.new], beam.cache
        return False

    def _narrowed(self, scores: np.ndarray) -> np.ndarray:
        if not (settings := self.request.settings).do_sample:
            return scores
        tokens, _ = candidates(scores, settings, max(2, 1 + len(settings.ends)))
        narrowed = np.full_like(scores, -np.inf)
        narrowed[tokens] = scores[tokens] / settings.temperature
        return narrowed

    def _advance(self) -> None:
        totals, settings = np.stack(self._totals), self.request.settings
        keys = totals.ravel()
        if settings.do_sample:  # the largest of these are a draw without replacement
            keys = keys - np.log(-np.log(self.request.random.uniform(keys.size) + 2**-25))
        count = min(max(2, 1 + len(settings.ends)) * self._width, keys.size)
        best = np.sort(np.argpartition(-keys, count - 1)[:count])
        best = best[np.argsort(-totals.flat[best], kind="stable")]
        running, used = list[_Beam](), set[int]()
        for rank, place in enumerate(best[totals.flat[best] > -np.inf].tolist()):
            number, token = divmod(place, totals.shape[1])
            parent = self._beams[number]
            beam = _Beam([*parent.new, token], totals.flat[place], parent.cache)
            if self.is_over_at(beam.new):
                score = beam.score / len(beam.new) ** settings.length_penalty
                self._finished += [replace(beam, score=score)] if rank < self._width else []
            elif len(running) < self._width:
                running.append(replace(beam, cache=beam.cache.copy()) if number in used else beam)
                used.add(number)
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self._width]
        self._beams, self._totals = running, []

    def _is_settled(self) -> bool:
        settings, request = self.request.settings, self.request
        if not self._beams or len(self._finished) < self._width:
            return not self._beams
        best, length = self._beams[0], len(self._beams[0].new)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = request.end - len(request.start)
        is_beaten = best.score / length**settings.length_penalty <= self._finished[-1].score
        return settings.early_stopping is True or bool(is_beaten)
