"""Runs a method's steps. It carries state, draws noise, checks guards and cuts off padding."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Protocol

import numpy as np

from .checks import sizes_in
from .errors import UsageError
from .host import FUNCTIONS, Unmet
from .manifest import CACHE, COUNT, GUARD, STATE, Blob, Ports
from .noise import Random
from .schedule import Call, Either, Host, Method, Operand, Repeat, Step, calls_in

Values = dict[str, Any]
Sizes = Mapping[str, int]

NOT_EMPTY = "no graph has to make something of an empty tensor, which ncnn cannot hold"


class Engine(Protocol):
    """Computes one graph: in ncnn, or in PyTorch."""

    ports: Ports

    def accepted(self, given: Values) -> tuple[Values, Sizes]:
        """These inputs as `run` takes them, and the dynamic sizes that they have."""

    def supply(self, blob: Blob, sizes: Sizes) -> Any:
        """Noise, or the first value of a state."""

    def run(self, inputs: Values, sizes: Sizes) -> Values: ...


class Interpreter:
    """State lasts as long as it does. If it `is_raw`, guards and padding are left as they come."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        is_raw: bool = False,
        random: Random | None = None,
        tokenize: Callable[..., Any] | None = None,
        carried: Values | None = None,
    ) -> None:
        self._engines, self._is_raw = engines, is_raw
        self._random = random = random or Random()
        self._carried = {} if carried is None else carried  # by the input's name
        self._functions: dict[str, Any] = FUNCTIONS | {
            "draw": lambda *given: random.draw(given[-1], given[:-1]),
            "tokenize": tokenize,
        }
        self._steps_run = self._depth = 0
        self.release: Callable[[set[str]], None] | None = None  # told of the graphs still needed

    def run(self, method: Method, given: Values) -> Values:
        deque(self.rounds(method.steps, values := dict(given)), maxlen=0)
        return values

    def rounds(self, steps: list[Step], values: Values) -> Iterator[None]:
        """It adds to `values`, and pauses after each round of a loop."""
        for place, step in enumerate(steps):
            self._steps_run += 1
            match step:
                case Call(graph, None):
                    values |= self._call(self._engines[graph], values)
                case Call(graph, list(takes), list(gives)):
                    results = self.call(graph, [_value(x, values) for x in takes])
                    values.update(zip(gives, results, strict=True))
                case Host():
                    values.update(zip(step.gives, self._host(step, values), strict=True))
                case Repeat():
                    yield from self._repeat(step, values)
                case Either(paths):
                    values |= self._either(paths, values)
            if self.release and not self._depth:
                self.release({call.graph for call in calls_in(steps[place + 1 :])})

    def call(self, graph: str, inputs: Sequence[Any]) -> Sequence[Any]:
        """The graph's own outputs, for its own inputs."""
        ports = (engine := self._engines[graph]).ports
        takes, gives = ([x for x in each if not x.role] for each in (ports.inputs, ports.outputs))
        shapes = [(blob, np.shape(x)) for blob, x in zip(takes, inputs, strict=True)]
        if any(0 in shape for _, shape in shapes):
            results = [np.zeros(x.shape_at(sizes_in(ports, shapes)), x.model_dtype) for x in gives]
            if any(x.size for x in results):
                raise Unmet(NOT_EMPTY)
            return results
        made = self._call(engine, {blob.name: x for blob, x in zip(takes, inputs, strict=True)})
        return [made[blob.name] for blob in gives]

    def inputs_of(self, engine: Engine, values: Values) -> tuple[Values, Sizes]:
        """All the inputs of the graph's next call, in its order."""
        blobs = engine.ports.inputs
        given, sizes = engine.accepted({x.name: values[x.name] for x in blobs if x.name in values})

        def missing(blob: Blob) -> Any:
            if (value := self._carried.get(blob.name)) is None:
                return engine.supply(blob, sizes)
            if blob.role == STATE and list(value.shape) != blob.shape_at(sizes):
                raise UsageError(f"{blob.name} is for inputs of other sizes; call reset() first")
            return value

        return {x.name: given[x.name] if x.name in given else missing(x) for x in blobs}, sizes

    def _call(self, engine: Engine, values: Values) -> Values:
        results, outputs = engine.run(*self.inputs_of(engine, values)), engine.ports.outputs
        if self._is_raw:
            return results
        for guard in outputs:
            if guard.role == GUARD and results[guard.name].any():
                raise Unmet(str(guard.about))
        for blob in engine.ports.inputs:
            if blob.role in (STATE, CACHE):
                self._carried[blob.name] = results[str(blob.about)]
        for size in (blob for blob in outputs if blob.role == COUNT):
            name = next(blob.name for blob in outputs if blob.blob == size.about)
            real = tuple(slice(round(length)) for length in results[size.name].tolist())
            results[name] = results[name][real]
        return results

    def _host(self, step: Host, values: Values) -> tuple[Any, ...]:
        operands = [as_array(_value(x, values)) for x in step.takes]
        try:
            made = self._functions[step.function](*operands, *step.constants)
        except (IndexError, ValueError) as error:
            raise UsageError(f"these inputs fail at a step `{step.function}`: {error}") from error
        return made if isinstance(made, tuple) else (made,)

    def _repeat(self, loop: Repeat, values: Values) -> Iterator[None]:
        carried, gathered = loop.carried or {}, loop.gathered or {}
        values |= {name: _value(first, values) for name, (first, _) in carried.items()}
        values |= {name: [] for name in gathered}
        self._depth += 1
        try:
            for number in count() if loop.until else range(_value(loop.times, values)):
                values |= {name: values[rows][number] for name, rows in (loop.table or {}).items()}
                values |= {loop.index: number} if loop.index else {}
                yield from self.rounds(loop.steps, values)
                for name, items in gathered.items():
                    values[name] += [as_array(values[item]) for item in items]
                values |= {name: _value(later, values) for name, (_, later) in carried.items()}
                yield
                if loop.until and values[loop.until]:
                    break
        finally:
            self._depth -= 1

    def _either(self, paths: list[list[Step]], given: Values) -> Values:
        """If none holds, the error is that of the path that got the farthest."""
        failures, noise = [], self._random.state
        for path in paths:
            self._random.state, start = noise, self._steps_run
            try:
                return self.run(Method([], [], path), given)
            except Unmet as error:
                failures.append((self._steps_run - start, error))
        raise max(failures, key=lambda failure: failure[0])[1]


def as_array(value: Any) -> Any:
    """A graph's result in the model's dtype. Any other value stays as it is."""
    blob = getattr(value, "blob", None)
    return np.asarray(value).astype(blob.model_dtype, copy=False) if blob else value


def _value(operand: Operand, values: Values) -> Any:
    return values[operand] if isinstance(operand, str) else operand
