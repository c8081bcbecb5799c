"""Draws other inputs from the domain that an example suggests."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import Program, ancestors, family_of, type_of
from patcher.graph.views import KEEP_ORDER

aten = torch.ops.aten

_TOO_FEW_TO_TELL = 4  # values, below which a pattern such as sortedness may be chance
_LEVELS, _WIDE_ENOUGH_FOR_STEPS, _MOST_STEPS = 255, 8, 4096
_MOST_COLUMNS = 8
_TRUSTED = ("aten", "prims", "pnnx_patcher")
_PASS_IDS_ON = KEEP_ORDER | {aten.to, aten.slice, aten.select, aten.expand, aten.transpose}


class Spread(IntEnum):
    """How far a draw strays from the example. A model that rejects one kind gets the next."""

    WIDE = 0  # whole vocabularies, other signs, a little beyond a narrow example
    WITHIN = 1  # the example's own values, or between them
    NEARBY = 2  # the example itself, with its floats moved by a few percent


def vocabulary_sizes(program: Program) -> list[int | None]:
    """For each input, the rows of the smallest embedding that it indexes."""

    def rows(node: Node) -> list[int]:
        found = []
        for user in node.users:
            if user.target is aten.embedding.default and user.args[1] is node:
                found.append(type_of(user.all_input_nodes[0]).shape[0])
            elif family_of(user) in _PASS_IDS_ON:
                found += rows(user)
        return [count for count in found if isinstance(count, int)]

    return [min(rows(node), default=None) for node in program.inputs]


def inputs_of_compiled_operators(program: Program) -> set[int]:
    """The places of inputs that reach an operator from outside PyTorch, which may trust them."""
    nodes = program.live_nodes()
    foreign = [node for node in nodes if getattr(node.target, "namespace", "aten") not in _TRUSTED]
    reaching = set(ancestors(program.graph, foreign))
    return {place for place, node in enumerate(program.inputs) if node in reaching}


def is_table(example: Tensor) -> bool:
    """Such as boxes, whose columns mean different things."""
    return example.ndim == 2 and example.shape[1] <= _MOST_COLUMNS


def draw_by_column(example: Tensor, shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Each column keeps to its own values, so one that numbers the images still does."""
    columns = []
    for column in example.numpy().T:
        is_index = (column % 1 == 0).all() and np.ptp(column) <= column.size
        drawing = _integers if is_index or column.dtype.kind != "f" else _floats
        columns.append(drawing(column, (shape[0],), Spread.WITHIN, rng))
    return torch.from_numpy(np.stack(columns, 1)).to(example.dtype)


def draw(
    example: Tensor,
    shape: Sequence[int],
    vocabulary: int | None,
    spread: Spread,
    rng: np.random.Generator,
) -> Tensor:
    values = np.atleast_1d(example.numpy())
    size = tuple(shape) or (1,)
    is_float = example.is_floating_point()
    drawn: np.ndarray
    if spread is Spread.NEARBY:
        drawn = np.resize(values, size) * (rng.uniform(0.95, 1, size) if is_float else 1)
    elif vocabulary and spread is Spread.WIDE:
        drawn = rng.integers(vocabulary, size=size)
    elif _is_mask(values) and not (is_float and np.ptp(values) == 0 and rng.random() < 0.7):
        drawn = _mask(values, size, rng)
    elif not is_float or (values.size > _TOO_FEW_TO_TELL and _is_whole(values)):
        drawn = _integers(values, size, spread, rng)
    else:
        drawn = _floats(values, size, spread, rng)
    if values.shape[-1] > _TOO_FEW_TO_TELL and _is_rising(values) and not _is_mask(values):
        drawn = np.sort(drawn)
    return torch.from_numpy(drawn.astype(values.dtype)).reshape(tuple(shape))


def with_steps(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Some floats moved to whole numbers, or to the levels of an image that was divided by 255.

    Random floats never land where a rounding or a comparison changes. No two are made equal.
    """
    if not x.is_floating_point() or x.numel() <= _TOO_FEW_TO_TELL or not x.isfinite().all():
        return x
    values = x.numpy().flatten()
    levels = _LEVELS if values.min() >= 0 and values.max() <= 1 else 1
    if levels == 1 and np.ptp(values) < _WIDE_ENOUGH_FOR_STEPS:
        return x
    places = rng.permutation(values.size)[: min(values.size // 2, _MOST_STEPS)]
    steps, first = np.unique(np.floor(values[places] * levels), return_index=True)
    is_inside = steps > max(values.min() * levels, 0)  # functions have poles at 0 and below
    values[places[first[is_inside]]] = steps[is_inside] / values.dtype.type(levels)
    return torch.from_numpy(values).reshape(x.shape)


def _is_whole(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and np.ptp(values) and (values == values.round()).all())


def _is_rising(values: np.ndarray) -> bool:
    return bool((values[..., 1:] >= values[..., :-1]).all())


def _is_mask(values: np.ndarray) -> bool:
    """0 and 1, or the 0 and minus infinity (or thereabouts) of an additive mask."""
    others = values[values != 0]
    return others.size == 0 or bool(
        (others == others[0]).all() and (others[0] == 1 or others[0] < -1e3)
    )


def _mask(values: np.ndarray, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    is_set = values != 0
    on = values[is_set][0] if is_set.any() else 1
    first = is_set.flat[0]
    is_padding = (
        values.shape[-1] > 1 and _is_rising(is_set != first) and (is_set[..., 0] == first).all()
    )
    if is_padding and size[-1] > 1:
        lengths = rng.integers(1, size[-1], (*size[:-1], 1))
        drawn = (np.arange(size[-1]) < lengths) == first
    else:
        drawn = rng.random(size) < np.clip(is_set.mean(), 0.25, 0.75)
    return np.where(drawn, on, 0)


def _integers(
    values: np.ndarray, size: tuple[int, ...], spread: Spread, rng: np.random.Generator
) -> np.ndarray:
    low, high = int(values.min()), int(values.max())
    if spread is Spread.WIDE and (values.size <= _TOO_FEW_TO_TELL or low == high):
        low, high = min(low, 1), max(high, -1)
    are_distinct = np.unique(values).size == values.size and high - low + 1 >= np.prod(size)
    return low + rng.choice(min(high - low + 1, 1 << 62), size, replace=not are_distinct)


def _floats(
    values: np.ndarray, size: tuple[int, ...], spread: Spread, rng: np.random.Generator
) -> np.ndarray:
    finite = np.sort(values[np.isfinite(values)].astype(np.float64))
    if finite.size == 0:
        return rng.choice(values.ravel(), size)
    share, place = np.modf(rng.uniform(0, finite.size - 1, size))
    low, high = (finite.take(place.astype(np.intp) + step, mode="clip") for step in (0, 1))
    drawn = low + (high - low) * share
    if spread is Spread.WIDE:
        if finite[0] == finite[-1] or finite.size <= _TOO_FEW_TO_TELL:
            drawn = (drawn if finite.any() else 1) * rng.uniform(0.1, 1, size)
        if finite[0] < 0 < finite[-1]:
            drawn = drawn * rng.choice([-1, 1], size) + 0.0  # ncnn loses the sign of a zero
    if finite.size < values.size:
        resampled = rng.choice(values.ravel(), size)
        drawn = np.where(np.isfinite(resampled), drawn, resampled)
    return drawn
