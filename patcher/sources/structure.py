"""Takes the named tensors out of a nested value, and puts others in their places."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from patcher.torch_private import pytree

PLAIN_VALUES = (type(None), bool, int, float, str)

_DEEPEST_OBJECT = 6

Rebuild = Callable[[Iterator[Tensor]], Any]


class Structure:
    """The shape of a value made of tuples, lists, mappings and dataclasses. Holds no tensor.

    `kinds` are the types that count as tensors.
    """

    def __init__(self, value: Any, keep_objects: bool = True, kinds: Any = Tensor) -> None:
        self._kinds = kinds
        self.names: list[str] = []
        self.objects: dict[str, str] = {}  # the type of each leaf that hides values
        self._keep_objects = keep_objects
        self._rebuild = self._describe(value, "")

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        return self._rebuild(iter(tensors))

    def _describe(self, value: Any, name: str) -> Rebuild:
        if isinstance(value, self._kinds):
            self.names.append(name)
            return next
        if opened := _open(value):
            children, close = opened
            parts = [self._describe(item, _join(name, key)) for key, item in children]
            return lambda tensors: close([part(tensors) for part in parts])
        if not isinstance(value, PLAIN_VALUES):
            if not self._keep_objects and _hides_values(value, _DEEPEST_OBJECT):
                self.objects[name] = type(value).__name__
            value = value if self._keep_objects else None
        return lambda _: value


def named_tensors(value: Any, name: str = "", kinds: Any = Tensor) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kinds):
        yield name, value
    elif opened := _open(value):
        for key, item in opened[0]:
            yield from named_tensors(item, _join(name, key), kinds)


def tensors_in(value: Any, kinds: Any = Tensor) -> list[Any]:
    return [tensor for _, tensor in named_tensors(value, "", kinds)]


def _hides_values(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return True
    slots = (getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ()))
    members = [*getattr(value, "__dict__", {}).values(), *slots]
    members += value.values() if isinstance(value, Mapping) else ()
    members += value if isinstance(value, list | tuple | set | frozenset | deque) else ()
    is_searched = depth > 0 and not isinstance(value, type)
    return is_searched and any(_hides_values(each, depth - 1) for each in members)


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _open(value: Any) -> tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]] | None:
    """A container's keys and items, and how to make another like it."""
    children, spec = pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    if not spec.is_leaf():
        keys = list(value) if isinstance(value, Mapping) else getattr(value, "_fields", ())
        labels = keys if len(keys) == len(children) else range(len(children))
        return list(zip(labels, children, strict=True)), spec.unflatten
    if isinstance(value, Mapping):
        keys = list(value)
        return list(value.items()), lambda items: dict(zip(keys, items, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind, keys = type(value), [field.name for field in dataclasses.fields(value) if field.init]
        fields = [(key, getattr(value, key)) for key in keys]
        return fields, lambda items: kind(**dict(zip(keys, items, strict=True)))
    return None
