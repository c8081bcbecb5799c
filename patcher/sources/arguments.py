"""Maps the flat list of input tensors to the model's own arguments, and back."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.errors import UsageError
from patcher.sources.structure import Structure, named_tensors

ANY_ARGUMENTS = inspect.signature(lambda *inputs, **keywords: None)


@dataclass(frozen=True)
class Call:
    """An example that has both positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Arguments:
    """The form of one example call. Whatever in it is not a tensor stays as it was given."""

    def __init__(self, function: Any, example: Any, kinds: Any = Tensor) -> None:
        """`kinds` are the types that count as tensors."""
        self._signature, self._kinds = signature_of(function), kinds
        args, kwargs = as_call(self._signature, example)
        order = {name: place for place, name in enumerate(self._signature.parameters)}
        kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
        self._structure = Structure((args, kwargs), kinds=kinds)
        self.names = list(self._by_name(args, kwargs))

    def call(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._structure.fill(tensors)

    def of_example(self, example: Any) -> list[Tensor]:
        args, kwargs = as_call(self._signature, example)
        return self.of_call(args, kwargs)

    def by_name(self, example: Any) -> dict[str, Any]:
        return self._by_name(*as_call(self._signature, example))

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if not kwargs and len(args) == len(self.names) and all(isinstance(x, Tensor) for x in args):
            return list(args)
        given = self._by_name(args, kwargs)
        if set(given) != set(self.names):
            raise UsageError(f"expected the tensors {self.names}, got {list(given)}")
        return [given[name] for name in self.names]

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        try:
            bound = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            parameters = ", ".join(self._signature.parameters)
            raise UsageError(f"the inputs do not fit the model's ({parameters}): {error}") from None
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                bound.update(bound.pop(name, {}))
        return dict(named_tensors(dict(bound), "", self._kinds))


def as_call(signature: inspect.Signature, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Call):
        return example.args, example.kwargs
    if isinstance(example, tuple | list):
        return tuple(example), {}
    if isinstance(example, Mapping) and _are_keywords(signature, example):
        return (), dict(example)
    return (example,), {}


def _are_keywords(signature: inspect.Signature, example: Mapping[Any, Any]) -> bool:
    """A mapping may also be the one argument of `forward(self, batch)`."""
    if binds(signature, (), example):
        return True
    names_a_parameter = any(key in signature.parameters for key in example)
    return names_a_parameter or not binds(signature, (example,), {})


def signature_of(function: Any) -> inspect.Signature:
    target = getattr(function, "forward", function)
    if isinstance(target, torch.ScriptMethod | torch.jit.ScriptFunction):
        schema: Any = target.schema
        declared = schema.arguments[isinstance(target, torch.ScriptMethod) :]
        return inspect.Signature([_parameter(argument) for argument in declared])
    try:
        return inspect.signature(target)
    except (TypeError, ValueError):
        return ANY_ARGUMENTS


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(argument.name.replace(".", "_"), kind, default=default)


def binds(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[Any, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
