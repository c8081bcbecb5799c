"""A vision-language model's processor, as settings that need no torch.

Each form is tried on made-up photographs, and is kept only if it gives the processor's values.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import groupby, product
from typing import Any

import numpy as np

from patcher.errors import Unsupported
from patcher.runtime.media import Medium
from patcher.runtime.views import Views
from patcher.sources.media import hub_part
from patcher.sources.picture_fit import fitted_picture, photograph
from patcher.tasks.generate.cache import Tensors

PROBES = (96, 150), (301, 113), (20, 31)  # heights and widths
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's number
_ALLOWED = 1.5 / 255  # on average


def processor_of(model: Any) -> Any:
    with suppress(Exception):  # it has none, or none that works here
        if model.name_or_path and hasattr(own := hub_part(model, "AutoProcessor"), "tokenizer"):
            return own if hasattr(own, "image_processor") else None
    return None


def probe_picture(shape: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.fromarray(photograph(shape))


def processed(processor: Any, shape: tuple[int, int]) -> Tensors:
    made = processor.image_processor([probe_picture(shape)], return_tensors="pt")
    return {name: x for name, x in made.items() if hasattr(x, "shape")}


def with_views(medium: Medium, processor: Any) -> Medium:
    wanted = [processed(processor, shape)[medium.data].numpy() for shape in PROBES]

    def fits(views: Views) -> bool:
        made = (views.of(probe_picture(shape))[0] for shape in PROBES)
        return all(
            a.size == b.size and np.abs(a.ravel() - b.ravel()).mean() * max(views.std) <= _ALLOWED
            for a, b in zip(made, wanted, strict=True)
        )

    if not (views := next(filter(fits, _forms(medium, processor, wanted[0])), None)):
        raise Unsupported("its processor cuts or scales a picture in a way that the runtime lacks")
    tokenizer = processor.tokenizer
    spelling = tokenizer.convert_ids_to_tokens(medium.token)
    marks = filter(None, (spelling, getattr(processor, "boi_token", None)))
    for mark in sorted(marks, key=lambda mark: mark not in (processor.chat_template or "")):
        with suppress(ValueError):
            wording = {
                key: _wording(processor, mark, x, medium) for key, x in _grids(views).items()
            }
            views = replace(views, wording=wording)
            return replace(medium, views=asdict(views), placeholder=mark, spelling=spelling)
    raise Unsupported("its processor marks a picture's place in a way that the runtime lacks")


def with_single_tokens(ids: list[int], token: int) -> list[int]:
    return [x for each, run in groupby(ids) for x in ([each] if each == token else run)]


def _forms(medium: Medium, processor: Any, example: np.ndarray) -> Iterator[Views]:
    own = processor.image_processor
    mean, std = (
        np.broadcast_to(getattr(own, f"image_{x}", 1), 3).tolist() for x in ("mean", "std")
    )
    plain = Views(mean, std, _FILTERS.get(int(getattr(own, "resample", None) or 0), "bicubic"), {})
    size = dict(getattr(own, "size", None) or {})
    if medium.is_packed:
        with suppress(AttributeError, KeyError):
            patches = {"side": own.patch_size, "merge": own.merge_size}
            patches["frames"] = getattr(own, "temporal_patch_size", 1)
            patches |= {"least_pixels": size["shortest_edge"], "most_pixels": size["longest_edge"]}
            yield replace(plain, patches=patches)
    elif example.size > np.prod(example.shape[-3:]) or medium.leading > 1:
        for longest, name in product(filter(None, [size.get("longest_edge")]), _FILTERS.values()):
            tiles = {"side": example.shape[-1], "longest": longest}
            yield replace(plain, tiles=tiles, interpolation=_FILTERS.get(int(own.resample), name))
    if example.size == np.prod(shape := example.shape[-3:]) and not medium.sizes:

        def prepare(pixels: np.ndarray) -> np.ndarray:
            made = own([pixels], return_tensors="pt", input_data_format="channels_last")
            return made[medium.data].flatten(0, -3)[:3].numpy()

        if picture := fitted_picture(medium.data, [*shape[1:]], prepare):
            yield replace(plain, fixed=asdict(picture))


def _grids(views: Views) -> dict[str, tuple[int, int]]:
    """A picture's shape for each grid of tiles that there can be."""
    if not views.tiles:
        return {"0x0": PROBES[0]}
    most = -(-views.tiles["longest"] // views.tiles["side"])
    grids = [*((n, most) for n in range(1, most + 1)), *((most, n) for n in range(1, most))]
    shapes = [tuple(16 * n - 8 * (n < most) for n in grid) for grid in grids]
    return {views.of(probe_picture(shape))[2]: shape for shape in shapes}  # type: ignore[arg-type, misc]


def _wording(processor: Any, mark: str, shape: tuple[int, int], medium: Medium) -> str:
    made = processor(text=[mark], images=[[probe_picture(shape)]], add_special_tokens=False)
    if medium.token not in (ids := with_single_tokens(made["input_ids"][0], medium.token)):
        raise ValueError("the mark is not the picture's")
    return processor.tokenizer.backend_tokenizer.decode([*map(int, ids)], skip_special_tokens=False)
