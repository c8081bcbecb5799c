"""Runs a method's steps. It carries state, draws noise, checks guards and cuts off padding."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from patcher.errors import UsageError
from patcher.runtime.manifest import CACHE, COUNT, GUARD, STATE, Blob, Ports
from patcher.runtime.schedule import Call, Host, Method, Repeat, Step
from patcher.runtime.texts import Text

Values = dict[str, Any]
Sizes = Mapping[str, int]

_HOST_FUNCTIONS: dict[str, Callable[..., tuple]] = {
    "unread_ids": Text.unread_ids,
    "extend": lambda text, logits: (text.extend(logits[0]),),
}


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

    def __init__(self, engines: Mapping[str, Engine], is_raw: bool = False) -> None:
        self._engines, self._is_raw = engines, is_raw
        self._carried: Values = {}  # by the input's name

    def run(self, method: Method, given: Values) -> Values:
        deque(self.rounds(method.steps, values := dict(given)), maxlen=0)
        return values

    def rounds(self, steps: list[Step], values: Values) -> Iterator[None]:
        """It adds to `values`, and pauses after each round of a loop."""
        for step in steps:
            match step:
                case Call(graph):
                    values |= self._call(self._engines[graph], values)
                case Host(function, takes, gives, constants):
                    made = _HOST_FUNCTIONS[function](*(values[x] for x in takes), *constants)
                    values.update(zip(gives, made, strict=True))
                case Repeat(body, until):
                    values[until] = False
                    while not values[until]:
                        yield from self.rounds(body, values)
                        yield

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
                raise UsageError(f"the files assume that {guard.about}\nThese inputs break that.")
        for blob in engine.ports.inputs:
            if blob.role in (STATE, CACHE):
                self._carried[blob.name] = results[str(blob.about)]
        for count in (blob for blob in outputs if blob.role == COUNT):
            name = next(blob.name for blob in outputs if blob.blob == count.about)
            real = tuple(slice(round(size)) for size in results[count.name].tolist())
            results[name] = results[name][real]
        return results
