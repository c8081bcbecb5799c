"""Finds the `Picture` that does what a library's own preprocessing does, by trying it on probes.

No setting is read, so it does not matter what a processor calls its settings, or how it reads them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from patcher.runtime.pictures import FILTERS, NEAREST, PLACEMENTS, ROUNDINGS, Picture

Prepare = Callable[[np.ndarray], np.ndarray]  # from rows, columns and RGB to the model's input

# Mean differences, in levels of 255. Rounding to whole levels alone gives the first.
_EXACT, _ALLOWED = 0.35, 1.5
# Heights and widths, as multiples of the input's. Shrinking them shows the filter.
_LARGE_PROBES = (1.31, 2.13), (2.07, 1.19)
# In pixels. Their proportions leave fractions and margins of every kind, which shows the rounding.
_SMALL_PROBES = (48, 64), (37, 59), (71, 43), (41, 47), (67, 53), (29, 61), (83, 49)
_LONGEST_PROBE = 1500


def fitted_picture(name: str, size: list[int], prepare: Prepare) -> Picture | None:
    """None if no description gives the library's values."""
    shrunk = min(1, _LONGEST_PROBE / 2 / max(size))
    large = [(int(a * size[0] * shrunk) | 1, int(b * size[1] * shrunk)) for a, b in _LARGE_PROBES]
    # Some processors keep a picture's proportions, and the files take only those of `size`.
    for shapes in [*large, *_SMALL_PROBES], [(2 * size[0], 2 * size[1])]:
        results = ((x, prepare(x)) for x in map(photograph, shapes))
        if probes := [(x, y) for x, y in results if list(y.shape[1:]) == size]:
            break
    else:
        return None
    shapes = [x.shape[:2] for x, _ in probes[: len(large)]]
    plain = _with_levels(name, size, prepare, shapes[0])
    known: dict[object, float] = {}

    def error_on(picture: Picture, pixels: np.ndarray, wanted: np.ndarray) -> float:
        sides = picture.scaled(*pixels.shape[:2])
        offsets = (PLACEMENTS[picture.placement](a - b) for a, b in zip(size, sides, strict=True))
        if (key := (id(pixels), picture.interpolation, *sides, *offsets)) not in known:
            gaps = np.abs(picture.prepared(pixels) - wanted).mean((1, 2))
            known[key] = 255 * float((gaps * np.abs(picture.std)).mean())
        return known[key]

    def error(picture: Picture) -> float:
        return float(np.mean([error_on(picture, *probe) for probe in probes]))

    scaled = [_scaled_size(prepare, plain, shape) for shape in shapes]
    best = min(_scalings(plain, shapes, scaled), key=lambda x: max(error(x), _EXACT))
    for others in (_filters, _roundings, _boxes) * 2:
        if max(error_on(best, *probe) for probe in probes) > _EXACT:
            best = min([best, *others(best)], key=error)
    if error(best) > _ALLOWED:
        return None
    scaling, (rows, columns) = best.scaling_and_box
    return replace(best, resize=rows) if scaling == "cover" and rows == columns else best


def photograph(shape: tuple[int, int]) -> np.ndarray:
    """It has detail at every scale, as a real one has."""
    from PIL import Image

    random, total = np.random.default_rng(0), np.zeros((*shape, 3))
    for step in 3, 9, 27:
        coarse = random.integers(0, 256, (shape[0] // step + 2, shape[1] // step + 2, 3), np.uint8)
        total += np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC))
    return (total / 3).astype(np.uint8)


def _flat(prepare: Prepare, shape: tuple[int, ...], color: Any) -> np.ndarray:
    return prepare(np.full((*shape, 3), color, np.uint8)).astype(np.float64)


def _with_levels(name: str, size: list[int], prepare: Prepare, shape: tuple[int, ...]) -> Picture:
    """Black and white give the arithmetic. Wherever they give the same value is padding."""
    black, white, red = (_flat(prepare, shape, color) for color in (0, 255, (255, 0, 0)))
    is_padding = (black == white).all(0)
    low, high, reddish = (np.median(x[:, ~is_padding], 1) for x in (black, white, red))
    std = 1 / (high - low)
    colors = "gray" if len(std) == 1 else "RGB" if reddish[0] != low[0] else "BGR"
    fill = _floats(np.median(black[:, is_padding], 1)) if is_padding.any() else None
    return Picture(name, size, colors, _floats(-low * std), _floats(std), fill=fill)


def _scaled_size(prepare: Prepare, picture: Picture, shape: tuple[int, ...]) -> list[float]:
    """Before it is cropped or padded. The slope that a ramp is left with tells that."""
    is_inside = (_flat(prepare, shape, 0) != _flat(prepare, shape, 255)).any(0)
    sides = []
    for axis, places in enumerate(np.indices(shape)):
        ramp = ((places + 0.5) * 255 / shape[axis]).round().astype(np.uint8)
        levels = prepare(np.dstack([ramp] * 3))[0] * picture.std[0]
        where = np.indices(levels.shape)[axis][is_inside]
        sides.append(abs(1 / np.polyfit(where, levels[is_inside], 1)[0]))
    return sides


def _scalings(
    picture: Picture, shapes: list[tuple[int, int]], scaled: list[list[float]]
) -> Iterator[Picture]:
    """Those that give the measured sizes, to within their rounding."""
    measured = np.mean(scaled, 0), np.min(scaled, 0), np.max(scaled, 0), picture.size
    for scaling, box in zip(("stretch", "cover", "fit", "fit"), measured, strict=True):
        guess = replace(picture, scaling=scaling, box=[max(round(x), 1) for x in box])
        if scaling == "fit" and picture.fill is None:
            continue
        sizes = [guess.scaled(*shape) for shape in shapes]
        if scaling == "stretch" or np.allclose(sizes, scaled, rtol=0.02, atol=2):
            yield from (replace(guess, placement=x) for x in ("centre", "corner"))


def _filters(picture: Picture) -> Iterator[Picture]:
    return (replace(picture, interpolation=x) for x in (*FILTERS, *NEAREST))


def _roundings(picture: Picture) -> Iterator[Picture]:
    return (replace(picture, rounding=a, placement=b) for a, b in product(ROUNDINGS, PLACEMENTS))


def _boxes(picture: Picture) -> Iterator[Picture]:
    rows, columns = picture.scaling_and_box[1]
    for down, across in product((-1, 0, 1), repeat=2):
        yield replace(picture, box=[max(rows + down, 1), max(columns + across, 1)])


def _floats(values: np.ndarray) -> list[float]:
    return [round(float(value), 6) + 0.0 for value in values]
