"""The readers: functions that compute ONNX's operators with PyTorch's.

A reader's parameters are the node's inputs in order, and its attributes by name, so an attribute
that a later opset made an input needs nothing more. An input annotated as `list`, `int` or `float`
arrives as Python's numbers, and one annotated as `Any` as it is. A parameter `outputs` gets the
number of outputs. Several results are a tuple.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from patcher.errors import Unsupported
from patcher.onnx.values import as_list, as_number, as_tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")

NEWEST = 1 << 30


@dataclass(frozen=True)
class Reader:
    function: Callable[..., Any]
    until: int = NEWEST  # the last opset that it reads
    limits: str = ""
    passes_on_to: Callable[..., Any] | None = None  # what takes its `**attributes`
    no_effect: Collection[str] = ()  # attributes that cannot change a result in float32
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where onnx has no schema
    is_random: bool = False
    chooses: bool = False  # whether it may choose a branch, or assume something

    @cached_property
    def names(self) -> set[str]:
        functions = filter(None, (self.function, self.passes_on_to))
        return {name for each in functions for name in inspect.signature(each).parameters}

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]

    def takes(self, count: int) -> bool:
        return count <= len(self._inputs) or any(p.kind is p.VAR_POSITIONAL for p in self._inputs)

    def settings(self, inputs: Sequence[Any]) -> list[Any]:
        """Those of the inputs that it takes as Python's numbers."""
        pairs = zip(self._inputs, inputs, strict=False)
        return [x for parameter, x in pairs if _kinds(parameter) & {list, int, float}]

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        parameters = chain(self._inputs, repeat(self._inputs[-1])) if inputs else ()
        results = self.function(*map(_argument, parameters, inputs), **attributes)
        return tuple(results) if isinstance(results, tuple) else (results,)


def _kinds(parameter: inspect.Parameter) -> set[Any]:
    hint = parameter.annotation
    options = get_args(hint) if isinstance(hint, UnionType) else [hint]
    return {get_origin(option) or option for option in options}


def _argument(parameter: inspect.Parameter, value: Any) -> Any:
    if value is None:
        return None if parameter.default is parameter.empty else parameter.default
    kinds = _kinds(parameter)
    if list in kinds:
        return as_list(value)
    if kinds & {int, float}:
        return as_number(value)
    return value if Any in kinds else as_tensor(value)


READERS: dict[str, list[Reader]] = defaultdict(list)


def reads(*operators: str, **options: Any) -> Callable[[Function], Function]:
    """An operator outside the standard is named with its domain: `com.microsoft.Gelu`."""

    def register(function: Function) -> Function:
        for operator in operators:
            READERS[operator].append(Reader(function, **options))
        return function

    return register


def reads_each(table: Mapping[str, Callable[..., Any]]) -> None:
    for operator, function in table.items():
        reads(operator)(function)


def reader_of(operator: str, opset: int = NEWEST) -> Reader | None:
    fitting = [reader for reader in READERS.get(operator, ()) if opset <= reader.until]
    return min(fitting, key=lambda reader: reader.until, default=None)


def choose(attribute: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    if value not in choices:
        raise Unsupported(f"its {attribute} is {value}, not one of {', '.join(map(str, choices))}")
    return choices[value]
