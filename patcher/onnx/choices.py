"""What a graph of fixed rules must settle about a file: its branches and assumptions.

Trial runs on the examples make the choices. Every later run follows them, and gives the guards
that the loader needs. Outside such a run, capture freezes a value that is read.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from patcher.errors import Unsupported
from patcher.report.findings import Origin
from patcher.runtime.manifest import GUARD
from patcher.sources.extras import Extra

Site = tuple[Origin, int]  # a node, and how often the run has been there before


@dataclass
class Choices:
    switches: set[Origin]  # the `If` nodes by which a flag picks one of two networks
    settings: dict[Any, Tensor]  # the inputs that must be numbers, such as a shape or a `k`
    branches: dict[Site, bool | None] = field(default_factory=dict)  # None computes both
    claims: dict[str, None] = field(default_factory=dict)

    inputs = ()

    @property
    def outputs(self) -> list[Extra]:
        return [Extra(f"assumption.{n}", GUARD, claim) for n, claim in enumerate(self.claims)]

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        extras: list[Tensor] = []
        with self.running(is_trial=False) as run:
            yield extras
        extras += [run.broken.get(claim, torch.tensor([False])) for claim in self.claims]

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
    origin: Origin = field(default_factory=Origin)
    broken: dict[str, Tensor] = field(default_factory=dict)  # a flag for each claim
    drawn: dict[str, Tensor] = field(default_factory=dict)
    _visits: Counter[Origin] = field(default_factory=Counter)

    def site(self) -> Site:
        self._visits[self.origin] += 1
        return self.origin, self._visits[self.origin] - 1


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
