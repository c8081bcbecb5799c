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
# Heights and widths, as multiples of the input's. They are wider, taller and smaller than it.
_PROBES = (1.31, 2.13), (2.07, 1.19), (0.61, 0.83)
_LONGEST_PROBE = 1500


def fitted_picture(name: str, size: list[int], prepare: Prepare) -> Picture | None:
    """None if no description gives the library's values."""
    shrunk = min(1, _LONGEST_PROBE / 2 / max(size))
    shapes = [(int(a * size[0] * shrunk) | 1, int(b * size[1] * shrunk)) for a, b in _PROBES]
    results = [(x, prepare(x)) for x in map(_photograph, shapes)]
    # Some processors keep a picture's proportions, and the files take only those of `size`.
    if not (probes := [(x, y) for x, y in results if list(y.shape[1:]) == size]):
        shapes = [(2 * size[0], 2 * size[1])]
        probes = [(x := _photograph(shapes[0]), prepare(x))]
        if list(probes[0][1].shape[1:]) != size:
            return None
    shapes = [x.shape[:2] for x, _ in probes]
    plain = _with_levels(name, size, prepare, shapes[0])
    errors: dict[str, float] = {}

    def error(picture: Picture) -> float:
        if str(picture) not in errors:
            gaps = (np.abs(picture.prepared(x) - y).mean((1, 2)) * picture.std for x, y in probes)
            errors[str(picture)] = 255 * max(float(each.mean()) for each in gaps)
        return errors[str(picture)]

    scaled = [_scaled_size(prepare, plain, shape) for shape in shapes]
    best = min(_scalings(plain, shapes, scaled), key=error)
    while error(best) > _EXACT and error(better := min(_neighbours(best), key=error)) < error(best):
        best = better
    scaling, (rows, columns) = best.scaling_and_box
    if scaling == "cover" and rows == columns:
        return replace(best, resize=rows) if error(best) <= _ALLOWED else None
    return best if error(best) <= _ALLOWED else None


def _photograph(shape: tuple[int, int]) -> np.ndarray:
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
    picture: Picture, shapes: list[tuple[int, ...]], scaled: list[list[float]]
) -> Iterator[Picture]:
    """Those that give the measured sizes, to within their rounding."""
    boxes = {"stretch": np.mean, "cover": np.min, "fit": np.max}
    for scaling, side in boxes.items():
        box = picture.size if scaling == "fit" and len(shapes) < len(_PROBES) else side(scaled, 0)
        scaling_one = replace(picture, scaling=scaling, box=[max(round(x), 1) for x in box])
        sizes = [scaling_one.scaled(*shape) for shape in shapes]
        if scaling == "stretch" or np.allclose(sizes, scaled, rtol=0.02, atol=2):
            yield from (replace(scaling_one, placement=x) for x in ("centre", "corner"))


def _neighbours(picture: Picture) -> Iterator[Picture]:
    rows, columns = picture.scaling_and_box[1]
    yield from (replace(picture, interpolation=x) for x in (*FILTERS, *NEAREST))
    yield from (
        replace(picture, rounding=a, placement=b) for a, b in product(ROUNDINGS, PLACEMENTS)
    )
    for down, across in product((-1, 0, 1), repeat=2):
        yield replace(picture, box=[max(rows + down, 1), max(columns + across, 1)])


def _floats(values: np.ndarray) -> list[float]:
    return [round(float(value), 6) + 0.0 for value in values]
