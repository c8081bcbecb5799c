"""Draws boxes or a mask into the picture that they were found in."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np

from patcher.cli.meanings import Meaning
from patcher.errors import UsageError, summarize
from patcher.runtime.pictures import Picture

_GOLDEN = 0.618  # of a turn, which keeps the hues of any few classes apart


def draw(image: Any, picture: Picture | None, meaning: Meaning, path: Path) -> None:
    if not picture or meaning.kind not in ("boxes", "mask"):
        raise UsageError(f"only boxes or a mask can be drawn, and this model gives {meaning.kind}")
    from PIL import Image, ImageDraw

    if meaning.mask is not None:
        corners = picture.in_source(np.array([[0, 0], picture.size[::-1]]), image.size, clips=False)
        (left, top), (right, bottom) = corners.round().astype(int).tolist()
        colours = np.array([(*_colour(n), 128 * bool(n)) for n in range(meaning.mask.max() + 1)])
        layer = Image.fromarray(colours[meaning.mask].astype(np.uint8))
        layer = layer.resize((right - left, bottom - top), Image.Resampling.NEAREST)
        image.paste(layer, (left, top), layer)
    pen, width = ImageDraw.Draw(image), max(image.size) // 300 + 1
    for row in reversed(meaning.rows) if meaning.kind == "boxes" else ():
        corners, colour = np.sort(np.reshape(row["box"], (2, 2)), 0), _colour(row["class"])
        pen.rectangle(corners.ravel().tolist(), outline=colour, width=width)
        text, place = f"{row['label']} {row['score']:.0%}", (*(corners[0] + 2 * width).tolist(),)
        pen.text(place, text, colour, font_size=7 * width, stroke_width=1, stroke_fill="black")
    try:
        image.save(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {summarize(error)}") from error


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.8, 1))
