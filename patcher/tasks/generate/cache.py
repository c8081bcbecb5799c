"""A model's own cache, as named tensors that pass in and out of a graph.

ncnn has no empty blob. So the keys and values that pass have a spare slot in front, which the model
never sees, and the first call is like any other.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from patcher.errors import Unsupported

Tensors = dict[str, Tensor]

_PARTS = ("keys", "values")
_CROSS = "cross_attention_cache"


class CacheForm:
    """It is read off two caches that the model made: after a prompt, and one token later."""

    def __init__(self, early: Any, later: Any) -> None:
        self._template = later
        before, self._tensors = _tensors_in(early), _tensors_in(later)
        self.encoded = [path for path, x in self._tensors.items() if _CROSS in path and x.ndim > 1]
        layers = {path: x for path, x in _attention_layers(later) if _CROSS not in path}
        self.windows = {
            f"{path}.{part}": window
            for path, layer in layers.items()
            if (window := getattr(layer, "sliding_window", 0))
            for part in _PARTS
        }
        self.growing = [f"{path}.{part}" for path in layers for part in _PARTS]
        self.state = []
        for path, x in self._tensors.items():
            if path in self.growing or path in self.encoded:
                continue
            if path not in before or before[path].shape != x.shape:
                raise Unsupported(f"{path} grows, and is not attention's keys or values")
            if not torch.equal(before[path], x):
                self.state.append(path)

    def empty(self) -> Tensors:
        return {
            path: torch.zeros_like(x[..., :1, :] if path in self.growing else x)
            for path, x in self._tensors.items()
            if path in self.growing or path in self.state
        }

    def filled(self, tensors: Mapping[str, Tensor], length: int) -> Any:
        """A cache of the model's own class that has seen `length` tokens."""
        given = {**self._tensors, **tensors, **{path: tensors[path].clone() for path in self.state}}
        memo: dict[int, Any] = {id(self._tensors[path]): x for path, x in given.items()}
        filled = copy.deepcopy(self._template, memo)
        for path, layer in _attention_layers(filled):
            if _CROSS not in path:
                layer.__class__ = _keeping_all(type(layer))
                layer.length, layer.slots = length, [layer.keys, layer.values]
                layer.keys, layer.values = (x[..., 1:, :] for x in layer.slots)
        return filled

    def contents(self, filled: Any) -> Tensors:
        """What the next call needs of it."""
        tensors = _tensors_in(filled)
        for path, layer in _attention_layers(filled):
            if _CROSS not in path:
                tensors |= {f"{path}.{p}": x for p, x in zip(_PARTS, layer.slots, strict=True)}
        return {path: tensors[path] for path in self._tensors if path in self.growing + self.state}

    def cross_attention_in(self, made: Any) -> Tensors:
        return {path: x for path, x in _tensors_in(made).items() if path in self.encoded}


class _KeepsAll:
    """Replaces how a layer of the cache stores. The loader drops what has left a sliding window."""

    length: int
    slots: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.slots = [torch.cat(pair, -2) for pair in zip(self.slots, (keys, values), strict=True)]
        self.length += keys.shape[-2]
        self.keys, self.values = (x[..., 1:, :] for x in self.slots)
        return self.keys, self.values

    def get_seq_length(self, *args: Any) -> int:
        return self.length

    def get_mask_sizes(self, queries: Any) -> tuple[int, int]:
        # Some releases of transformers pass their positions, and others their number.
        count = queries.shape[0] if isinstance(queries, Tensor) else queries
        kept = self.slots[0].shape[-2] - 1
        return kept + count, self.length - kept


def _keeping_all(kind: type) -> type:
    methods = {name: x for name, x in vars(_KeepsAll).items() if not name.startswith("_")}
    return type(kind.__name__, (kind,), methods)


def _attention_layers(root: Any) -> Iterator[tuple[str, Any]]:
    for path, x in _members(root, "cache"):
        parts = (getattr(x, part, None) for part in _PARTS)
        if all(
            isinstance(part, Tensor) and part.ndim > 2 and 0 not in part.shape[-1:]
            for part in parts
        ):
            yield path, x


def _tensors_in(root: Any) -> Tensors:
    return {path: x for path, x in _members(root, "cache") if isinstance(x, Tensor)}


def _members(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, Tensor | torch.SymInt | nn.Module | type):
        return
    members: Any = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for key, member in enumerate(value) if isinstance(value, list | tuple) else members.items():
        yield from _members(member, f"{path}.{key}")
