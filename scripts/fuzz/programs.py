"""A chain of random steps, which its seed alone decides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fuzz.steps import Shape, random_step

_LARGEST = 10_000  # elements in any value of an example
_MOST_AXES = 5
_OTHER_LENGTHS = 1, 2, 3, 5, 9, 14, 23, 40


@dataclass(frozen=True)
class Step:
    source: str
    reach: int  # how many steps before `x` its `y` was made


@dataclass(frozen=True)
class Program:
    shapes: tuple[Shape, ...]  # of the input, in each example
    steps: tuple[Step, ...] = ()

    def __call__(self, x: Tensor, jitter: float = 0) -> Tensor:
        """`jitter` stands in for rounding, which leaves whole numbers alone."""
        values = [x]
        for step in self.steps:
            names = {"x": values[-1], "y": values[max(-len(values), -1 - step.reach)]}
            value = eval(step.source, {"torch": torch, "F": F, "weights": weights, **names})
            if jitter:
                value = value * (1 + jitter * torch.randn(value.shape) * (value % 1 != 0))
            values.append(value)
        return values[-1]

    def __str__(self) -> str:
        lines = [f"x = {step.source}  # y is {step.reach} back" for step in self.steps]
        return "\n    ".join([f"x has the shapes {self.shapes}", *lines])

    def unseen_shapes(self, rng: Random) -> list[Shape]:
        """Axes that differ between the examples vary by themselves."""
        axes = list(zip(self.shapes[0], self.shapes[-1], strict=True))
        count = 3 if len(self.shapes) == 1 else 12
        others = [
            tuple(a if a == b else rng.choice(_OTHER_LENGTHS) for a, b in axes)
            for _ in range(count)
        ]
        return [*self.shapes, *others]

    def shorter(self) -> Iterator["Program"]:
        """Those without one of the steps that still run."""
        for place in reversed(range(len(self.steps))):
            other = replace(self, steps=self.steps[:place] + self.steps[place + 1 :])
            if other.steps and _result_shape(other):
                yield other


def weights(*shape: int) -> Tensor:
    values = np.random.default_rng([7, *shape]).uniform(-1, 1, shape)
    return torch.tensor(values * math.sqrt(shape[0] / math.prod(shape)), dtype=torch.float32)


def generate(seed: int, dynamic: bool) -> Program:
    rng = Random(seed)
    first = [rng.choice([1, 1, 2, 3, 4, 7]) for _ in range(rng.randint(1, 4))]
    second = list(first)
    for dim in rng.sample(range(len(first)), min(len(first), rng.choice([1, 1, 2]))):
        first[dim], second[dim] = rng.choice([(6, 10), (8, 13), (12, 7)])
    program = Program((tuple(first), tuple(second))[: 1 + dynamic])
    shape, length = program.shapes[0], rng.randint(4, 10)
    while len(program.steps) < length:
        step = Step(random_step(rng, shape), rng.randrange(4))
        longer = replace(program, steps=(*program.steps, step))
        if found := _result_shape(longer):
            program, shape = longer, found
    return program


def _result_shape(program: Program) -> Shape | None:
    """On the first example, if each gives a result that can be a blob."""
    try:
        results = [program(torch.ones(shape)) for shape in program.shapes]
    except (IndexError, RuntimeError, ValueError):
        return None
    rank = results[0].ndim
    fits = all(result.ndim == rank and 0 < result.numel() <= _LARGEST for result in results)
    return tuple(results[0].shape) if fits and 0 < rank <= _MOST_AXES else None
