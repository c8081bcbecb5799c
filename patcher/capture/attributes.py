"""The attributes of a model's modules, and which of them a call changes."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from patcher.torch_private import pytree

_CONTAINERS = (list, tuple, dict, deque)
_DEEPEST_HELPER = 2
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Attribute:
    path: str
    owner: Any = field(compare=False)  # a module, or a plain object that one holds
    name: str


@dataclass(frozen=True)
class Value:
    """An attribute's value, taken apart. The leaves are the very objects."""

    leaves: list[Any]
    spec: Any = None  # None for a value that is its own leaf

    @staticmethod
    def of(value: Any) -> "Value":
        return Value(*pytree.tree_flatten(value)) if type(value) in _CONTAINERS else Value([value])

    def rebuilt(self, leaves: list[Any]) -> Any:
        return leaves[0] if self.spec is None else pytree.tree_unflatten(leaves, self.spec)

    def copy(self) -> "Value":
        return Value([x.clone() if isinstance(x, Tensor) else x for x in self.leaves], self.spec)


Snapshot = dict[Attribute, Value]


def snapshot(model: nn.Module) -> Snapshot:
    return {
        Attribute(f"{path}.{name}".lstrip("."), owner, name): Value.of(value)
        for path, owner in owners(model)
        for name, value in _attributes_of(owner)
    }


def owners(model: nn.Module) -> list[tuple[str, Any]]:
    """The modules, and the plain objects that they hold, such as a cache, each with its path."""
    found = {id(module): (path, module) for path, module in model.named_modules()}
    level = [*found.values()]
    for _ in range(_DEEPEST_HELPER):
        helpers = (each for path, owner in level for each in _helpers_of(path, owner))
        level = [each for each in helpers if found.setdefault(id(each[1]), each) is each]
    return [*found.values()]


def changed_leaves(
    before: Snapshot, after: Snapshot, is_written: Callable[[Tensor], bool]
) -> dict[Attribute, list[int]]:
    """For each attribute that changed, the places among its leaves as they were before."""

    def differs(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor):
            return old is not new or is_written(old)
        return old is not new and not (type(old) is type(new) in (int, float, str) and old == new)

    changed = {}
    for attribute, new in after.items():
        old = before.get(attribute, Value([None]))
        if old.spec != new.spec:
            changed[attribute] = list(range(len(old.leaves)))
        elif places := [i for i, x in enumerate(old.leaves) if differs(x, new.leaves[i])]:
            changed[attribute] = places
    return changed


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, nn.Module):
        yield from chain(owner.named_parameters(recurse=False), owner.named_buffers(recurse=False))
    yield from _plain_attributes(owner)


def _plain_attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(owner, torch.jit.ScriptModule):
        yield from (item for item in vars(owner).items() if item[0] not in _MODULE_INTERNALS)


def _helpers_of(path: str, owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in _plain_attributes(owner):
        items = enumerate(value) if type(value) in (list, tuple) else [("", value)]
        for index, item in items:
            kind: Any = type(item)
            if is_helper(kind):
                yield f"{path}.{name}.{index}".strip("."), item


@cache
def is_helper(kind: Any) -> bool:
    """Python's and PyTorch's own objects, such as a logger, are no part of the model."""
    package = str(kind.__module__).partition(".")[0]
    is_own = package != "torch" and package not in sys.stdlib_module_names - {"__main__"}
    is_plain = kind.__dictoffset__ != 0 and not issubclass(kind, nn.Module | Tensor | type | Enum)
    return kind is SimpleNamespace or (is_own and is_plain)
