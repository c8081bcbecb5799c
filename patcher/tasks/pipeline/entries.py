"""A pipeline's functions as the user gave them, with their examples and choices."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.capture.pipelines.drawing import Seeded
from patcher.capture.pipelines.path import results_in
from patcher.capture.pipelines.reach import Reach
from patcher.errors import UsageError, nearest_hint
from patcher.partition.tape import dtype_name
from patcher.report.findings import Origin
from patcher.runtime.pipelines import CHOICE, NUMBER, TEXT, place_among
from patcher.runtime.schedule import FORWARD, Argument
from patcher.sources.arguments import Arguments, Call, as_call, signature_of
from patcher.sources.source import Source
from patcher.sources.structure import PLAIN_VALUES, tensors_in
from patcher.sources.subject import ForeignModel, Subject, on_cpu

Values = dict[str, Any]  # a call's arguments by name, with those inside tuples and dicts

_KINDS = Tensor, *PLAIN_VALUES


class Entry:
    """One function. Arguments that are neither tensors nor plain values stay as in its example."""

    def __init__(
        self,
        name: str,
        function: Any,
        examples: Sequence[Any],
        choices: Mapping[str, Sequence[Any]],
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"a pipeline must be a function or a module, not {function!r:.60}")
        if not examples:
            raise UsageError(f"{name} needs example inputs: a tuple, or a dict of keywords")
        if tensors_in(examples, np.ndarray | np.generic):
            raise UsageError("example inputs must be tensors and plain values, not NumPy's")
        self.name, self.function, self._signature = name, function, signature_of(function)
        calls = [self._with_chosen(*as_call(self._signature, x), choices) for x in examples]
        self._arguments = Arguments(function, calls[0], _KINDS)
        self.names = self._arguments.names
        self.examples = [*map(self.values_of, calls)]
        self.choices = {name: choices[name] for name in self.names if name in choices}
        for name in (name for name in self.choices if isinstance(self.examples[0][name], Tensor)):
            raise UsageError(f"choices is for plain values, and {name} is a tensor")

    def values_of(self, example: Any) -> Values:
        given = self._arguments.by_name(example)
        if given.keys() != set(self.names):
            raise UsageError(f"every example must give {self.names}, and one gives {[*given]}")
        values = {
            x: on_cpu(given[x], False) if torch.is_tensor(given[x]) else given[x]
            for x in self.names
        }
        for name, first in vars(self).get("examples", [values])[0].items():
            if _type_of(first) != _type_of(values[name]):
                kinds = f"{_type_of(first)} in the first example and {_type_of(values[name])}"
                raise UsageError(f"input {name} is {kinds} in another")
        return values

    def call(self, values: Mapping[str, Any]) -> Call:
        return Call(*self._arguments.call([values[name] for name in self.names]))

    def replay(self, values: Mapping[str, Any], at: Callable[[Origin | None], None]) -> Any:
        call, function = self.call(values), self.function
        run = partial(function.replay, at) if isinstance(function, ForeignModel) else function
        return run(*call.args, **call.kwargs)

    @property
    def positional(self) -> list[str]:
        names: list[str] = []
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                given = (x.split(".")[:2] for x in self.names if x.startswith(f"{name}."))
                names += dict.fromkeys(map(".".join, given))
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(name)
        return names

    def arguments(self, steering: Collection[str]) -> list[Argument]:
        """A float that differs between the examples and a text may be any, unless they steer."""
        return [self._argument(name, name in steering) for name in self.names]

    def _argument(self, name: str, steers: bool) -> Argument:
        values = [example[name] for example in self.examples]
        if isinstance(values[0], Tensor):
            sizes = zip(*(x.shape for x in values), strict=True)
            shape = [size[0] if len(set(size)) == 1 else "?" for size in sizes]
            return Argument(name, dtype_name(values[0].dtype), shape)
        own = getattr(self._signature.parameters.get(name), "default", inspect.Parameter.empty)
        default = [own] if isinstance(own, PLAIN_VALUES) else None
        choices = _distinct([*values, *self.choices.get(name, ())])
        if not (steers or name in self.choices):
            kinds = {type(x) if isinstance(x, bool | int) else _base_of(x) for x in choices}
            if kinds == {str}:
                return Argument(name, TEXT, default=default)
            if len(choices) > 1 and kinds in ({float}, {float, int}):
                return Argument(name, NUMBER, default=default)
        are_numbers = all(type(x) in (int, float) for x in choices)
        return Argument(name, CHOICE, None, sorted(choices) if are_numbers else choices, default)

    def _with_chosen(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], choices: Mapping[str, Sequence[Any]]
    ) -> Call:
        """An example may leave out an argument that has choices."""
        given = self._signature.bind_partial(*args, **kwargs).arguments
        left_out = (
            name for name in choices if name in self._signature.parameters and name not in given
        )
        return Call(args, kwargs | {name: choices[name][0] for name in left_out})


class Plain(Entry):
    """A plain model, which takes its tensors alone and in a row."""

    def __init__(self, subject: Subject) -> None:
        self.name, self.function, self.choices = FORWARD, subject.function, {}
        self._arguments, self.names = subject.arguments, subject.arguments.names
        self.examples = [dict(zip(self.names, x, strict=True)) for x in subject.examples]

    @property
    def positional(self) -> list[str]:
        return self.names


class Bound(Subject):
    """One call of a function, of which only the tensors are inputs."""

    needs_tensors = False

    def __init__(self, entry: Entry, values: Values, root: Reach, seed: int = 0) -> None:
        super().__init__(entry.function, entry.call(values))
        self.is_foreign = False  # whatever it calls
        self.function = lambda *args, **kwargs: results_in(entry.function(*args, **kwargs))
        self.root, self.extensions = root, (Seeded(seed, root.generators),)


class Entries(Bound):
    """As a subject it is the first function, on its first example."""

    root: Reach

    def __init__(
        self, each: Sequence[Entry], others: Sequence[Any], are_pieces: bool = False
    ) -> None:
        """`others` are borrowed too. If the inputs `are_pieces` of a batch, a count of 1 stays."""
        self.are_pieces = are_pieces
        self.each, root = each, Reach([*(entry.function for entry in each), *others])
        super().__init__(each[0], each[0].examples[0], root)

    @staticmethod
    def of(source: Source, choices: Mapping[str, Sequence[Any]]) -> "Entries":
        given = [x for x in (source.inputs, source.inputs2, *source.more_inputs) if x is not None]
        if isinstance(source.model, Mapping):
            each = [*_of_methods(source.model, given, choices)]
        else:
            each = [Entry(FORWARD, source.model, given, choices)]
        known = [name for entry in each for name in entry.names]
        for name in choices.keys() - set(known):
            raise UsageError(f"choices: there is no argument {name!r}{nearest_hint(name, known)}")
        entries = Entries(each, tensors_in(given, torch.Generator))
        entries.normalization = source.normalization
        return entries


def _of_methods(
    functions: Mapping[str, Any], given: Sequence[Any], choices: Mapping[str, Sequence[Any]]
) -> Iterable[Entry]:
    if not functions or not all(isinstance(name, str) for name in functions):
        raise UsageError("a dict of methods needs at least one, and strings as their names")
    if not all(isinstance(x, Mapping) and x.keys() <= functions.keys() for x in given):
        raise UsageError(f"the inputs must be a dict too, with the keys {', '.join(functions)}")
    for name, function in functions.items():
        yield Entry(name, function, [x[name] for x in given if name in x], choices)


def _distinct(values: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for value in values:
        found += [value] if place_among(found, value) is None else []
    return found


def _base_of(value: Any) -> type:
    return next(kind for kind in PLAIN_VALUES if isinstance(value, kind))


def _type_of(value: Any) -> str:
    is_tensor = isinstance(value, Tensor)
    return f"{dtype_name(value.dtype)} with {value.ndim} axes" if is_tensor else "a plain value"
