"""Makes the random numbers that a model draws come from inputs instead."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.counts.padded import COUNTS
from patcher.graph.ir import map_leaves
from patcher.runtime.manifest import NOISE
from patcher.sources.extras import Extra
from patcher.sources.subject import Subject
from patcher.torch_private import DispatchMode, OpOverload, without_modes

aten = torch.ops.aten

Shape = Sequence[int]
Draw = Callable[[str, Shape], Tensor]  # standard "normal" or "uniform" numbers of a shape
IsSeeded = Callable[[int, torch.Generator], bool]  # of a draw's number in a call, and its generator


def _normal(draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Shape | None = None) -> Tensor:
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    return draw("normal", torch.broadcast_shapes(*shapes) if size is None else size) * std + mean


def _normal_(draw: Draw, x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return x.copy_(_normal(draw, mean, std, x.shape))


def _uniform(draw: Draw, size: Shape, low: float = 0, high: float = 1) -> Tensor:
    return draw("uniform", size) * (high - low) + low


def _integers(draw: Draw, size: Shape, *bounds: int) -> Tensor:
    return _uniform(draw, size, *(0, *bounds)[-2:]).floor()


def _bernoulli(draw: Draw, x: Tensor, p: Any = None) -> Tensor:
    return (draw("uniform", x.shape) < (x if p is None else p)).to(x.dtype)


def _exponential_(draw: Draw, x: Tensor, rate: float = 1) -> Tensor:
    return x.copy_((1 - draw("uniform", x.shape)).log() / -rate)


_FORMULAS: dict[Any, Callable[..., Tensor]] = {
    aten.randn: lambda draw, size: draw("normal", size),
    aten.randn_like: lambda draw, x: draw("normal", x.shape).to(x.dtype),
    aten.rand: lambda draw, size: draw("uniform", size),
    aten.rand_like: lambda draw, x: draw("uniform", x.shape).to(x.dtype),
    aten.randint: lambda draw, *args: _integers(draw, args[-1], *args[:-1]).long(),
    aten.randint_like: lambda draw, x, *bounds: _integers(draw, x.shape, *bounds).to(x.dtype),
    aten.normal: _normal,
    aten.bernoulli: _bernoulli,
    aten.normal_: _normal_,
    aten.uniform_: lambda draw, x, *bounds: x.copy_(_uniform(draw, x.shape, *bounds)),
    aten.bernoulli_: lambda draw, x, *p: x.copy_(_bernoulli(draw, x, *(p or [0.5]))),
    aten.exponential_: _exponential_,
}


@dataclass(frozen=True)
class Source:
    distribution: str
    examples: list[Tensor]  # a draw for each example
    is_padded: bool = False


@dataclass(frozen=True)
class Noise:
    """A draw that has no source gets zeros: it reaches no output."""

    sources: Mapping[int, Source]  # by the draw's number in a call
    seeded: Collection[int] = ()  # the draws that are the same in every call

    @property
    def inputs(self) -> list[Extra]:
        return [Extra(f"noise.{n}", NOISE, each.distribution) for n, each in self.sources.items()]

    outputs = ()

    def only(self, places: Collection[int]) -> "Noise":
        return replace(
            self, sources=dict(x for i, x in enumerate(self.sources.items()) if i in places)
        )

    @contextmanager
    def around_call(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        given = dict(zip(self.sources, inputs, strict=True))

        def draw(number: int, distribution: str, shape: Shape) -> Tensor:
            if (noise := given.get(number)) is None:
                return torch.zeros(shape)
            is_padded, counts = self.sources[number].is_padded, COUNTS.get()
            whole = shape if counts is None else map(counts.bound, shape)
            # The comparison also ties their dynamic sizes together.
            if (counts is not None or not is_padded) and list(noise.shape) != list(whole):
                raise ValueError(f"the noise has the shape {noise.shape}, not {shape}")
            return (noise[tuple(map(slice, shape))] if is_padded else noise).clone()

        with Drawing(draw, _among(self.seeded)):
            yield []


def find_noise(subject: Subject, padded: Mapping[int, Sequence[Shape]]) -> Noise:
    """`padded` has, by the number of a draw, its shape with the padding in each example."""
    generator, seeded = torch.Generator().manual_seed(0), _seeded_draws(subject)
    runs: list[dict[int, tuple[str, Tensor]]] = []

    def draw(number: int, distribution: str, shape: Shape) -> Tensor:
        sample = torch.randn if distribution == "normal" else torch.rand
        whole = padded[number][len(runs) - 1] if number in padded else shape
        runs[-1][number] = distribution, sample(whole, generator=generator)
        return runs[-1][number][1][tuple(map(slice, shape))].clone()

    for example in subject.examples:
        runs.append({})
        with rolled_back(subject.root), Drawing(draw, _among(seeded)):
            run_reference(subject, example)
    sources = {
        number: Source(distribution, [run[number][1] for run in runs], number in padded)
        for number, (distribution, _) in runs[0].items()
        if all(number in run for run in runs)
    }
    return Noise(sources, seeded)


def _seeded_draws(subject: Subject) -> set[int]:
    """Those whose generator is in the same state in two calls, as the model seeds it each time."""
    states = []
    with rolled_back(subject.root):
        for _ in range(2):
            with Drawing(None, _among(())) as drawing:
                run_reference(subject, subject.examples[0])
            states.append(drawing.states)
    return {n for n, pair in enumerate(zip(*states, strict=False)) if torch.equal(*pair)}


def _among(seeded: Collection[int]) -> IsSeeded:
    return lambda number, generator: number in seeded


class Drawing(DispatchMode):
    """With no `draw`, it only notes the state that each draw finds its generator in."""

    def __init__(self, draw: Callable[..., Tensor] | None, is_seeded: IsSeeded) -> None:
        super().__init__()
        self._draw, self._is_seeded, self._numbers = draw, is_seeded, count()
        self.states: list[Tensor] = []

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (formula := _FORMULAS.get(op.overloadpacket)) is None or "out" in kwargs:
            return op(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        if self._draw is None:
            self.states.append(generator.get_state())
            return op(*args, **kwargs)
        if self._is_seeded(number := next(self._numbers), generator):
            return _as_constant(op, args, kwargs)
        result = formula(partial(self._draw, number), *args)
        return result.to(kwargs["dtype"]) if kwargs.get("dtype") else result


def _as_constant(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A draw that reads a tensor's values stays as it is, and lowering refuses it."""
    name, tensors = op.overloadpacket.__name__, [x for x in args if isinstance(x, Tensor)]
    if len(tensors) > name.endswith(("_", "_like")):
        return op(*args, **kwargs)
    plain = map_leaves(torch.SymInt, int, args)
    shapes = [[*map(int, x.shape)] for x in tensors]
    with without_modes():
        stand_ins = [torch.empty(shape, dtype=args[0].dtype) for shape in shapes]
        values = op(*stand_ins, *plain[len(tensors) :], **kwargs)
    return args[0].copy_(values) if name.endswith("_") else values
