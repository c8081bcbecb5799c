"""What `load` gives for a pipeline, which is called with the function's own arguments."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np

from .checks import converted
from .errors import UsageError, nearest_hint
from .interpreter import Interpreter, Values, as_array
from .manifest import Blob
from .model import Loaded
from .noise import Random
from .schedule import Argument, Method
from .tokenizer import Tokenizer

NUMBER, TEXT, CHOICE = "number", "text", "choice"


class Pipeline:
    """Call it, or `pipeline["name"]` if it has several methods. It returns the outputs by name."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.manifest = loaded, loaded.manifest
        self._tokenize = tokenizing(loaded.assets)

    def __getitem__(self, name: str) -> Callable[..., dict[str, np.ndarray]]:
        if name not in (methods := self.manifest.methods):
            hint = nearest_hint(str(name), methods) or f"; it has {', '.join(methods)}"
            raise UsageError(f"the pipeline has no method {name!r}{hint}")
        return partial(self._call, methods[name])

    def __call__(self, /, *args: Any, **named: Any) -> dict[str, np.ndarray]:
        name, *others = self.manifest.methods
        if others:
            names = ", ".join([name, *others])
            raise UsageError(
                f"the pipeline has the methods {names}; call one as in model[{name!r}]"
            )
        return self[name](*args, **named)

    def replay(self, arrays: Sequence[np.ndarray], is_raw: bool) -> list[np.ndarray]:
        """For the proof, which has written a call as `as_case` does."""
        return [*self.run(*self.from_case(arrays)).values()]

    def from_case(self, arrays: Sequence[np.ndarray]) -> tuple[Method, Values, Interpreter]:
        (number, seed), *rest = arrays
        method = [*self.manifest.methods.values()][number]
        pairs = zip(method.arguments or (), rest, strict=True)
        given = {each.name: _from_array(each, x) for each, x in pairs}
        return method, given, self._interpreter(Random(seed))

    def _call(self, method: Method, /, *args: Any, **named: Any) -> dict[str, np.ndarray]:
        given = by_name(method, args, named)
        return self.run(method, given, self._interpreter(self.loaded.random))

    def run(self, method: Method, given: Values, interpreter: Interpreter) -> Values:
        values = interpreter.run(method, {**self.loaded.constants, **checked(method, given)})
        return {name: np.array(as_array(values[name])) for name in method.outputs}

    def _interpreter(self, random: Random) -> Interpreter:
        interpreter = Interpreter(self.loaded.engines, False, random, self._tokenize)
        interpreter.release = self._keep_only if self.loaded.is_lazy else None
        return interpreter

    def _keep_only(self, needed: set[str]) -> None:
        for name in self.loaded.engines.keys() - needed:
            self.loaded.engines[name].release()


def as_case(number: int, method: Method, seed: int, given: Values) -> list[np.ndarray]:
    """A text is its bytes, and a choice is its place."""

    def array(argument: Argument) -> np.ndarray:
        value = given[argument.name]
        if argument.dtype == TEXT:
            return np.array([*value.encode()], np.uint8)
        return np.asarray(place_among(argument.choices, value) if argument.choices else value)

    return [np.array([number, seed]), *map(array, method.arguments or ())]


def _from_array(argument: Argument, array: np.ndarray) -> Any:
    if argument.choices:
        return argument.choices[int(array)]
    return array.tobytes().decode() if argument.dtype == TEXT else array


def tokenizing(assets: Mapping[str, bytes]) -> Callable[..., Any]:
    opened = cache(lambda name: Tokenizer(assets[name], {}))

    return lambda text, name, settings: opened(name).batch_of_one(text, *json.loads(settings))


def by_name(method: Method, args: Sequence[Any], named: Mapping[str, Any]) -> Values:
    """`method.inputs` are the parameters that can be given by position."""
    arguments = {each.name: each for each in method.arguments or ()}

    def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if name in arguments or not isinstance(value, list | tuple | Mapping):
            yield name, value
        else:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from leaves(f"{name}.{key}", item)

    pairs = [*zip(method.inputs, args, strict=False), *named.items()]
    flat = [leaf for pair in pairs for leaf in leaves(*pair)]
    given = {name: x.default[0] for name, x in arguments.items() if x.default} | dict(flat)
    if (
        len(args) > len(method.inputs)
        or len(dict(flat)) < len(flat)
        or given.keys() != {*arguments}
    ):
        raise UsageError(
            f"the pipeline takes {', '.join(arguments) or 'nothing'}; got {len(args)} by position "
            f"and {', '.join(named) or 'none'} by name"
        )
    return given


def checked(method: Method, given: Values) -> Values:
    """As the steps take them: a choice is its place among those that there are."""
    return {each.name: _checked(each, given[each.name]) for each in method.arguments or ()}


def place_among(choices: Sequence[Any], value: Any) -> int | None:
    """True is not taken for 1."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, Real | str | None):
        return None
    alike = (n for n, x in enumerate(choices) if isinstance(x, bool) == isinstance(value, bool))
    return next((place for place in alike if choices[place] == value), None)


def _checked(argument: Argument, value: Any) -> Any:
    name, kind, shape = argument.name, argument.dtype, argument.shape
    if shape is not None:
        array = converted(Blob(name, name, shape, kind, kind, None), value)
        pairs = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise UsageError(f"{name} must be {written(argument)}; got {list(array.shape)}")
        return array
    if kind == CHOICE:
        if (place := place_among(argument.choices or (), value)) is None:
            raise UsageError(
                f"{name} must be {written(argument)}, as the export was shown; got {value!r:.60}. "
                "Export with `choices` for other values"
            )
        return place
    if kind == TEXT and isinstance(value, str):
        return value
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if kind == NUMBER and isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise UsageError(f"{name} must be {written(argument)}; got {value!r:.60}")


def written(argument: Argument) -> str:
    if argument.shape is not None:
        return f"[{', '.join(map(str, argument.shape))}]"
    if argument.choices:
        *others, last = map(repr, argument.choices)
        return f"{', '.join(others)} or {last}" if others else last
    return "a text" if argument.dtype == TEXT else "a finite number"
