"""Tensors whose size follows values. ncnn has none, so each is padded to a bound."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Count:
    """A size that follows values."""

    value: Tensor  # one integer
    bound: Any  # which may be a formula of dynamic sizes
    is_real: bool = False  # whether the file has cast it to a float

    def is_same(self, other: "Count") -> bool:
        return self.value is other.value


@dataclass(frozen=True, eq=False)
class Padded:
    """Along each axis in `counts` the real elements come first. The rest may hold anything."""

    data: Tensor
    counts: Mapping[int, Count]

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def shape(self) -> list[Any]:
        return [self.counts.get(axis, size) for axis, size in enumerate(self.data.shape)]

    def filled(self, filler: Any = 0, axes: Any = None) -> Tensor:
        """With `filler` as the padding of `axes`, or of all."""
        data = self.data
        for axis in (axis for axis in self.counts if axes is None or axis in axes):
            is_padding = torch.arange(data.shape[axis]) >= self.counts[axis].value
            data = data.masked_fill(is_padding.reshape(-1, *[1] * (self.ndim - 1 - axis)), filler)
        return data

    def trimmed(self) -> Tensor:
        """Without the padding. Capture freezes the counts."""
        data = self.data
        for axis, count in self.counts.items():
            data = data.narrow(axis, 0, int(count.value))
        return data


@dataclass(frozen=True, eq=False)
class Coordinates(Padded):
    """Of the true elements of `mask`. Most readers need only their `places` in the flat mask."""

    mask: Tensor
    places: Tensor


def padded(data: Tensor, counts: Mapping[int, Count]) -> Any:
    return Padded(data, counts) if counts else data


def counts_of(x: Any) -> Mapping[int, Count]:
    return x.counts if isinstance(x, Padded) else {}


def filled(x: Any, filler: Any = 0, axes: Any = None) -> Any:
    return x.filled(filler, axes) if isinstance(x, Padded) else x
