"""Runs a pipeline's schedule in PyTorch, and keeps samples of what each graph is given."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.partition.partition import Partition
from patcher.runtime.host import Unmet
from patcher.runtime.interpreter import NOT_EMPTY, Interpreter
from patcher.runtime.noise import Random
from patcher.runtime.pipelines import checked, tokenizing
from patcher.runtime.schedule import Method
from patcher.sources.subject import shapes_of
from patcher.verify.rounding_noise import LAST_PLACES

Watch = Callable[[str, list[Tensor], list[np.ndarray]], None]  # a graph, its inputs and its outputs

_REAL_CALLS = 3  # of a graph at one size, in a hurried run


class InTorch(Interpreter):
    """A hurried run repeats a network's last results in place of most of its calls.

    Its values are then only typical, which is enough for samples.
    """

    def __init__(
        self,
        partition: Partition,
        tokenizers: Mapping[str, str],
        seed: int | None,
        watch: Watch = lambda *_: None,
        is_hurried: bool = False,
    ) -> None:
        assets = {name: content.encode() for content, name in tokenizers.items()}
        super().__init__({}, False, Random(seed), tokenizing(assets))
        self._partition, self._watch, self._is_hurried = partition, watch, is_hurried
        self._earlier: dict[Any, list[list[np.ndarray]]] = defaultdict(list)

    def results(self, method: Method, values: Mapping[str, Any]) -> list[np.ndarray]:
        made = self.run(method, self._partition.store.arrays | checked(method, dict(values)))
        return [np.array(made[name]) for name in method.outputs]

    def call(self, graph: str, inputs: Sequence[Any]) -> list[np.ndarray]:
        replay = self._partition.graphs[graph]
        tensors = [
            torch.from_numpy(np.array(x)).to(t) for x, t in zip(inputs, replay.dtypes, strict=True)
        ]
        earlier = self._earlier[graph, *shapes_of(tensors)]
        if len(earlier) == _REAL_CALLS:
            return earlier[-1]
        with torch.no_grad():
            made = replay(**dict(zip(replay.names, tensors, strict=True)))
        results = [x.numpy(force=True) for x in made]
        if not all(x.numel() for x in tensors):
            if any(x.size for x in results):
                raise Unmet(NOT_EMPTY)
            return results
        if self._is_hurried and replay.block.weights:
            earlier.append(results)
        self._watch(graph, tensors, results)
        return results


class Shaken(InTorch):
    """Changes the last bits of what phases are made from, as another program's rounding would."""

    def call(self, graph: str, inputs: Sequence[Any]) -> list[np.ndarray]:
        makes_a_phase = self._partition.graphs[graph].block.makes_a_phase
        return super().call(graph, [*map(_shaken, inputs)] if makes_a_phase else inputs)


def _shaken(x: Any) -> Any:
    if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
        return x
    factors = 1 + LAST_PLACES * np.random.default_rng(0).standard_normal(x.shape)
    return np.where(x == x.round(), x, x * factors).astype(x.dtype)


class Samples:
    """For each graph, its inputs on some calls, drawn evenly from all that it has had."""

    def __init__(self, most: int) -> None:
        self._most, self._rng = most, np.random.default_rng(0)
        self._calls: dict[str, int] = defaultdict(int)
        self.drawn: dict[str, list[list[Tensor]]] = defaultdict(list)
        self._extremes: dict[str, dict[Any, list[Tensor]]] = defaultdict(dict)

    def note(self, graph: str, inputs: list[Tensor], results: list[np.ndarray]) -> None:
        if not all(x.size for x in results):
            return
        self._calls[graph] += 1
        if len(drawn := self.drawn[graph]) < self._most:
            drawn.append(inputs)
        elif (place := int(self._rng.integers(self._calls[graph]))) < self._most:
            drawn[place] = inputs
        extremes = self._extremes[graph]
        for place, axis in ((n, axis) for n, x in enumerate(inputs) for axis in range(x.ndim)):
            for sign in (1, -1):
                known = extremes.setdefault((place, axis, sign), inputs)
                if sign * inputs[place].shape[axis] > sign * known[place].shape[axis]:
                    extremes[place, axis, sign] = inputs

    def examples_for(self, graph: str) -> list[list[Tensor]]:
        """With each axis at its least and its most. The first two differ along the most axes."""

        def sizes(inputs: list[Tensor]) -> np.ndarray:
            return np.array([size for x in inputs for size in x.shape])

        found = [
            *{id(x): x for x in (*self._extremes[graph].values(), *self.drawn[graph])}.values()
        ]
        found.sort(key=lambda x: (np.sum(sizes(x) == 1), -np.sum(sizes(x))))
        return found[:1] + sorted(found[1:], key=lambda x: np.sum(sizes(x) == sizes(found[0])))
