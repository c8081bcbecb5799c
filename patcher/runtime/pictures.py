"""How a picture becomes a model's input. The C++ runtime does the same."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BRIGHTNESS = 0.299, 0.587, 0.114
ROUNDINGS: dict[str, Callable[[float], int]] = {
    "down": math.floor,
    "nearest": round,
    "up": math.ceil,
}
# From the room that is left over, which is negative where the picture is cropped, to its offset.
PLACEMENTS: dict[str, Callable[[int], int]] = {
    "centre": lambda room: int(room / 2),
    "centre_even": lambda room: room // 2 if room > 0 else round(room / 2),
    "centre_up": lambda room: -(-room // 2) if room > 0 else int(room / 2),
    "corner": lambda room: 0,
}


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


# Each with its reach. Shrinking widens Pillow's filters, but not OpenCV's plain ones.
FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: np.maximum(1 - x, 0)),
    "bicubic": (2, lambda x: _cubic(x, -0.5)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3) * (x < 3)),
    "plain_bilinear": (1, lambda x: np.maximum(1 - x, 0)),
    "plain_bicubic": (2, lambda x: _cubic(x, -0.75)),
}
NEAREST = {"nearest": 0.5, "nearest_floor": 0.0}  # where in a pixel of the result they look


@dataclass(frozen=True)
class Picture:
    """The picture is scaled, and is then cropped or padded to `size`.

    Its values are `(pixel / 255 - mean) / std`, with the channels first.
    """

    input: str
    size: list[int]  # height and width
    colors: str  # RGB, BGR or gray
    mean: list[float]
    std: list[float]
    resize: int | None = None  # the shorter side, if the picture covers a square box
    interpolation: str = "bilinear"
    scaling: str | None = None  # the picture is made to "stretch" to, "cover" or "fit" the box
    box: list[int] | None = None
    rounding: str = "down"  # of the side that follows from the other
    placement: str = "centre"
    fill: list[float] | None = None  # the input's values in the padding

    @property
    def scaling_and_box(self) -> tuple[str, list[int]]:
        if self.resize:
            return "cover", [self.resize] * 2
        return self.scaling or "stretch", self.box or self.size

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        scaling, (rows, columns) = self.scaling_and_box
        if scaling == "stretch":
            return rows, columns
        rounded = ROUNDINGS[self.rounding]
        if (rows * width > columns * height) == (scaling == "cover"):
            return rows, max(rounded(rows * width / height), 1)
        return max(rounded(columns * height / width), 1), columns

    def prepared(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels` has rows, columns, and RGB from 0 to 255."""
        sides = zip(pixels.shape, self.scaled(*pixels.shape[:2]), self.size, strict=False)
        down, across = (self._weights(*each) for each in sides)
        planes = np.moveaxis(pixels, -1, 0).astype(np.float32)
        planes = (down @ (planes @ across.T).clip(0, 255)).clip(0, 255)
        if self.colors == "gray":
            planes = np.tensordot(BRIGHTNESS, planes, 1)[None]
        planes = planes[::-1] if self.colors == "BGR" else planes
        mean, std, fill = (np.reshape(x, (-1, 1, 1)) for x in (self.mean, self.std, self.fill or 0))
        is_inside = np.outer(down.any(1), across.any(1))
        return np.where(is_inside, (planes / 255 - mean) / std, fill).astype(np.float32)

    def in_source(
        self, points: np.ndarray, size: tuple[int, int], clips: bool = True
    ) -> np.ndarray:
        """Points of the input, as x and y, where they lie in a picture of this width and height."""
        scaled = self.scaled(*size[::-1])
        offsets = [
            PLACEMENTS[self.placement](a - b) for a, b in zip(self.size, scaled, strict=True)
        ]
        found = (points - offsets[::-1]) * size / scaled[::-1]
        return found.clip(0, size) if clips else found

    def _weights(self, before: int, after: int, size: int) -> np.ndarray:
        """For each place of the input, a row that is all zeros in the padding."""
        places = np.arange(size) - PLACEMENTS[self.placement](size - after)
        ratio, weights = before / after, np.zeros((size, before), np.float32)
        inside = np.flatnonzero((places >= 0) & (places < after))
        if self.interpolation in NEAREST:
            centres = (places[inside] + NEAREST[self.interpolation]) * ratio
            weights[inside, np.minimum(centres.astype(int), before - 1)] = 1
            return weights
        is_plain = self.interpolation.startswith("plain")
        (reach, shape), width = FILTERS[self.interpolation], 1 if is_plain else max(ratio, 1)
        centres = (places[inside, None] + 0.5) * ratio
        taps = np.floor(centres - reach * width + 0.5) + np.arange(math.ceil(2 * reach * width) + 1)
        sources = taps.clip(0, before - 1).astype(int)
        shares = shape(np.abs(taps + 0.5 - centres) / width) * (is_plain | (taps == sources))
        np.add.at(weights, (inside[:, None], sources), shares / shares.sum(1, keepdims=True))
        return weights
