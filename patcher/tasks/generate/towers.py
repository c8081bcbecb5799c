"""The networks that turn a picture or a sound into rows for a prompt, and examples for them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from patcher.capture.size_tensors import KeepingSizes, tensor_of_sizes
from patcher.errors import Unsupported, summarize
from patcher.graph.sizes import is_fixed
from patcher.runtime.media import PICTURE, SOUND, Medium
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.structure import tensors_in
from patcher.tasks.generate.cache import Tensors
from patcher.tasks.generate.windows import windows_as_masks

# transformers' word for each, and the name of its data.
KINDS = {PICTURE: ("image", "pixel_values"), SOUND: ("audio", "input_features")}

_SIZES = "grid_thw", "grid_hw", "image_sizes"  # how the names of such inputs end
_GRIDS = (3, 5), (4, 2), (2, 7), (6, 6)  # in units
_FRAMES = 236, 412, 97  # of a sound
_MERGES = "spatial_merge_size", "merge_size", "merge_kernel_size", "spatial_conv_size"

Plane = tuple[str, int | None]  # a key of the model's result, and a place in the list there


class Tower(nn.Module):
    """Takes one piece, as `Medium.pieces` gives it. Each row has all the `planes` side by side."""

    def __init__(self, model: Any, kind: str, medium: Medium, row: Sequence[int]) -> None:
        super().__init__()
        self.model, self.kind, self.medium, self._row = model, kind, medium, row
        self.planes: list[Plane] = []

    def forward(self, **piece: Tensor) -> Tensor:
        medium, data = self.medium, piece[self.medium.data]
        if medium.sizes:
            sizes = (
                [x * medium.unit for x in data.shape[:2]] if medium.is_packed else data.shape[-2:]
            )
            piece[medium.data] = data.reshape(-1, *self._row) if medium.is_packed else data
            piece[medium.sizes] = tensor_of_sizes([[*[1] * medium.has_frames, *sizes]])
        with ExitStack() as stack:
            if not is_fixed(*data.shape):
                stack.enter_context(windows_as_masks(self.model))
                stack.enter_context(KeepingSizes())
            made = self.made_of(piece)
        return torch.cat([rows_in(made, plane) for plane in self.planes], -1)

    def made_of(self, inputs: Tensors) -> Mapping[str, Any]:
        made = _function_of(self.model, self.kind)(**inputs, return_dict=True)
        return made if isinstance(made, Mapping) else {"": made}


@dataclass(frozen=True)
class Found:
    tower: Tower
    examples: list[Tensors]  # as the processor gives them, each of one piece

    def pieces(self) -> list[Tensors]:
        found = (x for each in self.examples for x in self.tower.medium.pieces(each))
        return [{name: torch.from_numpy(x) for name, x in piece.items()} for piece in found]


def rows_in(made: Mapping[str, Any], plane: Plane) -> Tensor:
    key, place = plane
    tensors = tensors_in(made[key] if place is None else made[key][place])
    return torch.cat([x.reshape(-1, x.shape[-1]) for x in tensors])


def planes_in(made: Mapping[str, Any]) -> Iterator[Plane]:
    for key in sorted(made, key=lambda key: key != "pooler_output"):
        places = range(len(made[key])) if isinstance(made[key], list | tuple) else ()
        for plane in [(key, None), *((key, place) for place in places)]:
            tensors = tensors_in(made[key] if plane[1] is None else made[key][plane[1]])
            if len({x.shape[-1:] for x in tensors}) == 1 and tensors[0].ndim:
                yield plane


def kinds_of(model: Any) -> list[str]:
    """Those that the model takes in its prompt."""
    takes = inspect.signature(model.forward).parameters
    is_first = model.main_input_name
    return [kind for kind, (_, data) in KINDS.items() if data in takes and data != is_first]


def find_tower(model: Any, kind: str, shown: Sequence[Tensors]) -> Found:
    """`shown` come from the processor or the user. Without them, the usual forms are tried."""
    word, data = KINDS[kind]
    token = getattr(model.config, f"{word}_token_id", None)
    if model.config.is_encoder_decoder or token is None or not _function_of(model, kind):
        raise Unsupported(f"the model does not put features in the place of an {word} token")
    takes = inspect.signature(_function_of(model, kind)).parameters
    shown = [{name: x for name, x in each.items() if name in takes} for each in shown]
    problem = f"no usual form of {data} fits the model"
    for number, found in enumerate(_forms(model, kind, Medium(token, data, {}), [*takes], shown)):
        try:
            for example in found.examples:
                found.tower.made_of(example)
            return found
        except Exception as error:
            raise_if_out_of_memory(error)
            problem += "" if number else f" (the first gives {summarize(error)})"
    raise Unsupported(f"{problem}; give an example from its processor as the inputs")


def _function_of(model: Any, kind: str) -> Any:
    name = f"get_{KINDS[kind][0]}_features"
    return getattr(model.base_model, name, None) or getattr(model, name, None)


def _forms(
    model: Any, kind: str, plain: Medium, takes: list[str], shown: Sequence[Tensors]
) -> Iterator[Found]:
    random, config = torch.Generator().manual_seed(0), model.config
    own = getattr(config, "vision_config" if kind == PICTURE else "audio_config", None) or config
    sizes = next((name for name in takes if name.endswith(_SIZES)), None)
    mask = next((name for name in takes if name.endswith("mask")), None)

    def setting(*names: str, default: int) -> int:
        found = (getattr(owner, name, None) for name in names for owner in (own, config))
        value = next(filter(None, found), default)
        return value[-1] if isinstance(value, list | tuple) else value

    def with_shapes(shapes: Sequence[Sequence[int]], leading: int, axes: list[int]) -> Found:
        medium = replace(plain, masks={mask: axes} if mask else {}, leading=leading)
        given = ({plain.data: torch.randn(*shape, generator=random)} for shape in shapes)
        pieces = Found(tower := Tower(model, kind, medium, ()), [*given]).pieces()
        return Found(tower, pieces)

    def with_sizes(row: Sequence[int], unit: int, is_packed: bool) -> Found:
        name, examples = str(sizes), []
        medium = replace(
            plain, sizes=name, has_frames="thw" in name, unit=unit, is_packed=is_packed
        )
        for height, width in ((a * unit, b * unit) for a, b in _GRIDS):
            shape = (height * width, *row) if is_packed else (1, 3, height, width)
            grid = torch.tensor([[*[1] * medium.has_frames, height, width]])
            examples.append({plain.data: torch.randn(shape, generator=random), name: grid})
        return Found(Tower(model, kind, medium, row), examples)

    if kind == SOUND:
        bins = setting("num_mel_bins", default=128)
        for counts in _FRAMES, [2 * setting("max_source_positions", default=1500)]:
            yield with_shapes([(1, bins, count) for count in counts], 1, [0, 2])
        return
    patch, merge = setting("patch_size", default=14), setting(*_MERGES, default=2)
    if shown and sizes not in shown[0]:
        yield _as_shown(model, plain, shown)
    if sizes and "grid" in sizes:
        frames = setting("temporal_patch_size", default=1)
        rows = [3 * frames * patch**2], [3 * patch**2], [3, patch, patch]
        given = [each[plain.data].shape[1:] for each in shown[:1]]
        for unit, row in product(dict.fromkeys((merge, 2, 4)), (*given, *rows)):
            yield with_sizes(row, unit, True)
        return
    side = setting("image_size", default=16 * patch)
    if not (shown and sizes in shown[0]):
        yield with_shapes([(1, 3, side, side)], 1, [0, 2, 3])
        yield with_shapes([(1, 1, 3, side, side)], 2, [0, 1, 3, 4])
    if sizes:
        yield with_sizes((), patch * merge, False)


def _as_shown(model: Any, plain: Medium, shown: Sequence[Tensors]) -> Found:
    data = shown[0][plain.data]
    pixels = [axis for axis in range(data.ndim) if axis != data.ndim - 3]

    def axes_of(x: Tensor) -> list[int]:
        return pixels if [*x.shape] == [data.shape[axis] for axis in pixels] else []

    masks = {name: axes_of(x) for name, x in shown[0].items() if name != plain.data}
    medium = replace(plain, masks=masks, leading=2 if data.ndim == 5 else 1)
    pieces = Found(tower := Tower(model, PICTURE, medium, ()), [*shown]).pieces()
    return Found(tower, [*{x[plain.data].shape: x for x in reversed(pieces)}.values()])
