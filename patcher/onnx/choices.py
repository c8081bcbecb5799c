"""What a graph of fixed rules must settle about a file: its branches, bounds and assumptions.

Trial runs on the examples make the choices. Every later run follows them, and gives the guards
and the counts that the loader needs. Outside such a run, capture freezes a value that is read.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from patcher.counts.padded import HEADROOM
from patcher.errors import Unsupported
from patcher.onnx.padded import Count
from patcher.report.findings import Origin
from patcher.runtime.manifest import COUNT, GUARD
from patcher.sources.extras import Extra

Site = tuple[Origin, int]  # a node, and how often the run has been there before


@dataclass
class Choices:
    switches: set[Origin]  # the `If` nodes by which a flag picks one of two networks
    growing: tuple[int, int] | None  # the input and the axis that bounds are multiples of
    settings: dict[Any, Tensor]  # the inputs that must be numbers, such as a shape or a `k`
    branches: dict[Site, bool | None] = field(default_factory=dict)  # None computes both
    multiples: dict[Site, int] = field(default_factory=dict)
    claims: dict[str, None] = field(default_factory=dict)
    padded_outputs: dict[int, None] = field(default_factory=dict)  # by their places
    draws: dict[str, bool] = field(default_factory=dict)  # by name, whether each is padded

    @property
    def inputs(self) -> list[Extra]:
        return []

    @property
    def outputs(self) -> list[Extra]:
        return [
            *(Extra(f"assumption.{n}", GUARD, claim) for n, claim in enumerate(self.claims)),
            *(Extra(f"count.{n}", COUNT, f"out{n}") for n in self.padded_outputs),
        ]

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        extras: list[Tensor] = []
        with self.running(is_trial=False) as run:
            yield extras
        extras += [run.broken.get(claim, torch.tensor([False])) for claim in self.claims]
        extras += [run.shapes[place] for place in self.padded_outputs]

    @contextmanager
    def running(self, is_trial: bool) -> Iterator["Run"]:
        token = RUN.set(run := Run(self, is_trial))
        try:
            yield run
        finally:
            RUN.reset(token)


@dataclass
class Run:
    choices: Choices
    is_trial: bool  # then it may add to the choices
    inputs: Sequence[Tensor] = ()
    origin: Origin = field(default_factory=Origin)
    broken: dict[str, Tensor] = field(default_factory=dict)  # a flag for each claim
    shapes: dict[int, Tensor] = field(default_factory=dict)  # of the outputs, without padding
    drawn: dict[str, Tensor] = field(default_factory=dict)
    _visits: Counter[Origin] = field(default_factory=Counter)

    def site(self) -> Site:
        self._visits[self.origin] += 1
        return self.origin, self._visits[self.origin] - 1

    @property
    def unit(self) -> Any:
        growing = self.choices.growing
        return self.inputs[growing[0]].shape[growing[1]] if growing else 1


RUN: ContextVar[Run | None] = ContextVar("run", default=None)


def assume(claim: str, is_broken: Tensor) -> None:
    """`claim` ends the sentence "the files assume that"."""
    if run := RUN.get():
        about = f"{claim}, at {run.origin.place}"
        if run.is_trial:
            run.choices.claims[about] = None
        if about in run.choices.claims:
            flag = is_broken.any().reshape(1)
            run.broken[about] = run.broken[about] | flag if about in run.broken else flag
            return
    if is_broken.any():
        raise Unsupported(f"it converts only if {claim}")


def held(value: Any, x: Any) -> Any:
    """A setting has the example's numbers. Any other value is left as it is."""
    if not (run := RUN.get()) or (fixed := run.choices.settings.get(value)) is None:
        return x
    assume(f"{value.name} stays {fixed.tolist()}", x != fixed)
    return fixed


def bounded(find: Callable[[], Tensor], is_needed: bool, least: int = 0) -> Count | None:
    """A size that the file does not bound. None unless `is_needed` was true in a trial run."""
    if not (run := RUN.get()):
        return None
    site, multiples = run.site(), run.choices.multiples
    if not (site in multiples or (run.is_trial and is_needed)):
        return None
    count = find()
    if run.is_trial:
        needed = math.ceil(HEADROOM * int(count) / run.unit)
        multiples[site] = max(multiples.get(site, 1), needed)
    bound = multiples[site] * run.unit + least
    assume(f"a size stays within {HEADROOM} times what the examples need", count > bound)
    return Count(count.clamp(max=bound), bound)
