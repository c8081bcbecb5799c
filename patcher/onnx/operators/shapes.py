"""Operators that rearrange a tensor, cut it or pad it."""

import math
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed, is_one, same_sizes
from patcher.onnx.operators.registry import choose, reads
from patcher.onnx.values import scalar_of

FAR = (1 << 31) - 1  # from here on, a slice's bound means the end
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _is_zero(*sizes: Any) -> bool:
    return is_fixed(*sizes) and not any(sizes)


@reads("Identity")
def identity(x: Any) -> Any:
    return x


@reads("Dropout", no_effect=["seed"], limits="not in training mode")
def dropout(x: Tensor, ratio: Any = 0.5, training_mode: int = 0, *, outputs: int) -> Any:
    if training_mode and ratio:
        raise Unsupported("its training_mode is on")
    return (x, torch.ones_like(x, dtype=torch.bool)) if outputs > 1 else x


@reads("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[i] if _is_zero(n) and not allowzero else n for i, n in enumerate(shape)]
    )


@reads("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@reads("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes or [axis for axis, size in enumerate(x.shape) if is_one(size)])


@reads("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


@reads("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@reads("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    """Exporters expand a mask to its own shape. It then stays one mask, with one count."""
    return x if same_sizes(x.shape, shape) else x.expand(torch.broadcast_shapes(x.shape, shape))


@reads("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@reads("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    filled = [part for part in parts if not _is_zero(part.shape[axis])]
    return torch.cat(filled or parts, axis)


@reads("Split", no_effect=["num_outputs"])  # which must be the number of outputs
def split(x: Tensor, split: list[int] | None = None, *, axis: int, outputs: int) -> Any:
    if not split:
        each = (x.shape[axis] + outputs - 1) // outputs
        split = [*[each] * (outputs - 1), x.shape[axis] - each * (outputs - 1)]
    return tuple(x.split(split, axis))


@reads("Slice")
def slice_of(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    count = len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        if step < 0:
            start = max(start, -x.shape[axis]) if is_fixed(start, x.shape[axis]) else start
            x, start, end = x.flip(axis), -1 - start, -1 - end
        first = None if is_fixed(start) and start <= -FAR else start
        last = None if is_fixed(end) and end >= FAR - 1 else end
        x = torch.ops.aten.slice(x, axis, first, last, abs(step))
    return x


def pad_sides(x: Tensor, before: Any, after: Any, value: Any = 0, mode: str = "constant") -> Tensor:
    """Pads the last axes."""
    amounts = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    while amounts and _is_zero(*amounts[-2:]):
        del amounts[-2:]
    if is_fixed(*amounts) and min(amounts, default=0) < 0 < max(amounts):
        cuts, added = ([pick(n, 0) for n in amounts] for pick in (min, max))
        if mode == "constant":
            return F.pad(F.pad(x, added, value=value), cuts)
        x, amounts = F.pad(x, cuts), added
    if not amounts or mode == "constant":
        return F.pad(x, amounts, value=value) if amounts else x
    count = len(amounts) // 2
    if count <= 3 and x.ndim - count in (1, 2) and _fits_once(x, amounts, mode):
        return F.pad(x, amounts, mode)
    for axis, first, last in zip(
        range(-1, -count - 1, -1), amounts[::2], amounts[1::2], strict=True
    ):
        if not _is_zero(first, last):
            size = x.shape[axis]
            x = x.index_select(axis, _source(torch.arange(size + first + last) - first, size, mode))
    return x


def _fits_once(x: Tensor, amounts: list[int], mode: str) -> bool:
    pairs = [(n, x.shape[-1 - place // 2]) for place, n in enumerate(amounts)]
    return mode == "replicate" or all(n < size for n, size in pairs if is_fixed(n, size))


def _source(places: Tensor, size: int, mode: str) -> Tensor:
    if mode == "replicate" or is_one(size):
        return places.clamp(0, size - 1)
    if mode == "circular":
        return places % size
    return size - 1 - (places % (2 * size - 2) - (size - 1)).abs()


@reads("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | None = None,
    axes: list[int] | None = None,
    *,
    mode: str,
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[place], pads[place + len(pads) // 2]
    filler = 0 if value is None else scalar_of(value)
    if mode == "constant" and isinstance(filler, Tensor):
        is_inside = pad_sides(torch.ones_like(x), before, after) > 0
        return torch.where(is_inside, pad_sides(x, before, after), filler.reshape(()))
    return pad_sides(x, before, after, filler, choose("mode", mode, _PAD_MODES))


@reads("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@reads("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@reads("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x
