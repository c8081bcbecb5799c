"""How a picture becomes the inputs of a vision-language model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .errors import UsageError, needs_extra, summarize
from .pictures import Picture

_LONGEST_RATIO = 200  # of the sides of a picture that is cut into patches


class Unreadable(UsageError):
    """A file that is no picture or sound."""


def open_picture(source: Any) -> Any:
    """A path, a Pillow image or an array of bytes, as an upright RGB image."""
    with needs_extra("generate"):
        from PIL import Image, ImageOps

    def as_rgb(image: Any) -> Any:
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "F":
            raise ValueError("it holds floats, whose range is unknown")
        if upright.mode.startswith("I"):  # of 16 bits, which Pillow would clip at 255
            upright = Image.fromarray((np.asarray(upright) / 257).round().astype(np.uint8))
        return upright.convert("RGB")

    is_path = isinstance(source, str | PathLike)
    try:
        if not is_path:
            return as_rgb(source if isinstance(source, Image.Image) else Image.fromarray(source))
        with Image.open(Path(source)) as image:
            return as_rgb(image)
    except (OSError, ValueError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        name = source if is_path else f"given as {type(source).__name__}"
        raise Unreadable(f"cannot read the picture {name}: {summarize(error)}") from error


@dataclass(frozen=True)
class Views:
    """The picture is shown once at a fixed size, as patches at about its own, or as tiles.

    `wording` has the text that stands for it in a prompt, by its rows and columns of tiles. Each
    run of the picture's token is written once there.
    """

    mean: list[float]
    std: list[float]
    interpolation: str
    wording: dict[str, str]
    fixed: dict[str, Any] | None = None  # a `Picture`
    patches: dict[str, int] | None = None  # side, merge, frames, least_pixels and most_pixels
    tiles: dict[str, int] | None = None  # side, and the longest side of the whole

    def of(self, image: Any) -> tuple[np.ndarray, list[int], str]:
        """Its values, its grid of patches, and its key in `wording`."""
        if self.patches:
            return *self._patches(image, self.patches), "0x0"
        if self.tiles:
            tiles, key = self._tiles(image, **self.tiles)
            return tiles, [], key
        return Picture(**self.fixed or {}).prepared(np.asarray(image))[None], [], "0x0"

    def _patches(self, image: Any, form: Mapping[str, int]) -> tuple[np.ndarray, list[int]]:
        side, merge, sides = form["side"], form["merge"], np.array(image.size[::-1])
        if sides.max() > _LONGEST_RATIO * sides.min():
            raise UsageError(
                f"one side of a picture can be at most {_LONGEST_RATIO} times the other"
            )
        blocks, area = np.round(sides / (block := side * merge)), sides.prod()
        if blocks.prod() * block**2 > form["most_pixels"]:
            blocks = np.floor(sides / math.sqrt(area / form["most_pixels"]) / block).clip(1)
        elif blocks.prod() * block**2 < form["least_pixels"]:
            blocks = np.ceil(sides * math.sqrt(form["least_pixels"] / area) / block)
        rows, columns = blocks.astype(int).tolist()
        planes = self._planes(self._resized(image, rows * block, columns * block))
        patches = planes.reshape(3, 1, rows, merge, side, columns, merge, side)
        patches = patches.repeat(form["frames"], 1).transpose(2, 5, 3, 6, 0, 1, 4, 7)
        return patches.reshape(rows * columns * merge**2, -1), [1, rows * merge, columns * merge]

    def _tiles(self, image: Any, side: int, longest: int) -> tuple[np.ndarray, str]:
        """Row by row, and then the whole picture."""

        def shorter(longer: int) -> int:
            ratio = image.width / image.height
            return int(longer / ratio if ratio >= 1 else longer * ratio)

        def resized(longer: int, other: int) -> Any:
            is_wide = image.width >= image.height
            return self._resized(image, *((other, longer) if is_wide else (longer, other)))

        image = resized(longest, max(shorter(longest) + shorter(longest) % 2, 1))
        whole = -(-longest // side) * side
        image = resized(whole, max(-(-shorter(whole) // side), 1) * side)
        rows, columns, planes = image.height // side, image.width // side, self._planes(image)
        if rows == columns == 1:
            return planes[None], "0x0"
        tiles = planes.reshape(3, rows, side, columns, side).transpose(1, 3, 0, 2, 4)
        overview = self._planes(self._resized(image, side, side))
        return np.array([*tiles.reshape(-1, 3, side, side), overview]), f"{rows}x{columns}"

    def _resized(self, image: Any, height: int, width: int) -> Any:
        from PIL import Image

        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def _planes(self, image: Any) -> np.ndarray:
        values = (np.asarray(image, np.float32) / 255 - self.mean) / self.std
        return values.transpose(2, 0, 1).astype(np.float32)
