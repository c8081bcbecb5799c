"""The attributes of a model's modules, and which of them a call changes."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from patcher.torch_private import pytree

_CONTAINERS = (list, tuple, dict, deque)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Attribute:
    path: str
    owner: nn.Module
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
        Attribute(f"{path}.{name}".lstrip("."), module, name): Value.of(value)
        for path, module in model.named_modules()
        for name, value in _attributes_of(module)
    }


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


def _attributes_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    yield from tensors
    if not isinstance(module, torch.jit.ScriptModule):
        yield from (item for item in vars(module).items() if item[0] not in _MODULE_INTERNALS)
