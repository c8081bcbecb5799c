"""Pictures and sounds as a model's inputs, by its own preprocessing where it brings one."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import UsageError, needs_extra, summarize
from patcher.runtime.audio import read_sound
from patcher.runtime.manifest import Picture
from patcher.sources.inputshape import InputShape
from patcher.sources.spec import SOUNDS, Normalization

_USUAL_RATE = 16_000
_BICUBIC = 3  # in Pillow


class Unreadable(UsageError):
    """A file that is no picture or sound."""


def hub_part(model: Any, reader: str, **options: Any) -> Any:
    """A tokenizer or a processor from where a transformers model came."""
    import transformers

    revision = getattr(model, "hub_revision", None)
    return getattr(transformers, reader).from_pretrained(
        model.name_or_path, trust_remote_code=False, revision=revision, **options
    )


def is_picture(x: Tensor) -> bool:
    return x.ndim in (3, 4) and x.shape[-3] in (1, 3) and x.is_floating_point()


def open_picture(path: Path) -> Any:
    with needs_extra("calibration"):
        from PIL import Image, ImageOps
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Unreadable(f"cannot read the picture {path}: {summarize(error)}") from error


def own_shape(path: Path) -> InputShape:
    """For a model of whose inputs nothing else is known."""
    if path.suffix.lower() in SOUNDS:
        return InputShape((1, len(read_sound(path, _USUAL_RATE))))
    return InputShape((1, 3, *open_picture(path).size[::-1]))


@dataclass
class Media:
    """`example` has the model's inputs by name, and gives each picture its size."""

    model: Any
    example: Mapping[str, Tensor]
    stated: Normalization

    def read(self, path: Path) -> dict[str, Tensor]:
        return self._sound(path) if path.suffix.lower() in SOUNDS else self._picture(path)

    @property
    def knows_pictures(self) -> bool:
        return bool(self.stated or hasattr(self.model, "pretrained_cfg") or self._is_from_hub)

    def from_hub(self, reader: str) -> Any:
        advice = "give the data as an .npz file, or as tensors from Python"
        if not self._is_from_hub:
            raise UsageError(f"the model brings no preprocessing for this data; {advice}")
        try:
            return hub_part(self.model, reader)
        except Exception as error:
            raise UsageError(f"the model has no {reader} ({summarize(error)}); {advice}") from error

    def own(self, made: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not (own := {name: x for name, x in made.items() if name in self.example}):
            raise UsageError(
                f"the data gives {', '.join(made)}, and the model takes {', '.join(self.example)}"
            )
        return own

    def described_picture(self) -> Picture | None:
        """For the manifest, where it is known."""
        if not (name := self._picture_input):
            return None
        if self.stated:
            return self._as_stated(name)
        *_, channels, height, width = self.example[name].shape
        found = None
        if hasattr(self.model, "pretrained_cfg"):
            found = _by_timm(name, [height, width], self.model)
        elif self._is_from_hub:
            with suppress(Exception):  # it has none, or none on this machine
                processor = hub_part(self.model, "AutoImageProcessor", local_files_only=True)
                found = _by_processor(name, [height, width], processor)
        return found if found and len(found.mean) == len(found.std) == channels else None

    @property
    def _is_from_hub(self) -> bool:
        return bool(getattr(self.model, "name_or_path", ""))

    @property
    def _picture_input(self) -> str | None:
        names = [name for name, x in self.example.items() if is_picture(x)]
        return max(names, key=lambda name: self.example[name].ndim, default=None)

    def _sound(self, path: Path) -> dict[str, Tensor]:
        rate = self._features.sampling_rate if self._is_from_hub else _USUAL_RATE
        try:
            samples = read_sound(path, rate)
        except UsageError as error:
            raise error if isinstance(error.__cause__, ImportError) else Unreadable(error) from None
        if self._is_from_hub:
            return self.own(self._features(samples, sampling_rate=rate, return_tensors="pt"))
        for name, x in self.example.items():
            if x.is_floating_point() and x.ndim and x.numel() == x.shape[-1]:
                fitted = np.resize(samples, x.shape[-1])
                return {name: torch.from_numpy(fitted).reshape(x.shape)}
        raise UsageError("the model takes no sound as one row of samples; give an .npz file")

    @cached_property
    def _features(self) -> Any:
        return self.from_hub("AutoFeatureExtractor")

    def _picture(self, path: Path) -> dict[str, Tensor]:
        image = open_picture(path)
        if not (name := self._picture_input):
            raise UsageError("the model takes no image with its channels first; give an .npz file")
        shape, pixels = self.example[name].shape, self._picture_reader(image)
        if pixels.shape[1:] != shape[-2:]:
            pixels = F.interpolate(pixels[None], shape[-2:], mode="bilinear", antialias=True)[0]
        return {name: pixels.expand(shape)}

    @cached_property
    def _picture_reader(self) -> Callable[[Any], Tensor]:
        if self.stated or not self.knows_pictures:
            picture = self._as_stated(self._picture_input or "")
            return lambda image: _stretched(image, picture)
        if hasattr(self.model, "pretrained_cfg"):
            from timm.data import create_transform, resolve_model_data_config

            return create_transform(**resolve_model_data_config(self.model))
        processor = self.from_hub("AutoImageProcessor")
        return lambda image: processor(image, return_tensors="pt").pixel_values[0]

    def _as_stated(self, name: str) -> Picture:
        *_, channels, height, width = self.example[name].shape
        given = self.stated.mean or (0.0,), self.stated.std or (1.0,)
        if any(len(each) not in (1, channels) for each in given):
            raise UsageError(f"mean and std must fit the input, which has {channels} channels")
        mean, std = (list(each) * (channels // len(each)) for each in given)
        return Picture(name, [height, width], "gray" if channels == 1 else "RGB", mean, std)


def _stretched(image: Any, picture: Picture) -> Tensor:
    from PIL import Image

    image = image.convert("L") if picture.colors == "gray" else image
    pixels = np.asarray(image.resize(picture.size[::-1], Image.Resampling.BILINEAR), np.float32)
    normal = (np.atleast_3d(pixels) / 255 - picture.mean) / picture.std
    return torch.from_numpy(normal).permute(2, 0, 1).float()


def _by_timm(name: str, size: list[int], model: Any) -> Picture:
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(model)
    mean, std = (_floats(config[key]) for key in ("mean", "std"))
    is_stretched = config["crop_mode"] == "squash"
    resize = None if is_stretched else int(min(size) / config["crop_pct"])
    colors = "gray" if len(mean) == 1 else "RGB"
    return Picture(name, size, colors, mean, std, resize, config["interpolation"])


def _by_processor(name: str, size: list[int], processor: Any) -> Picture:
    """Its arithmetic is read off a black and a white picture, whatever its settings are called."""
    from PIL import Image

    def levels(color: str) -> np.ndarray:
        pixels = processor(Image.new("RGB", (64, 64), color), return_tensors="pt").pixel_values[0]
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double().numpy()

    black, white, red = map(levels, ("black", "white", "red"))
    std = 1 / (white - black)
    colors = "gray" if len(std) == 1 else "RGB" if red[0] > black[0] else "BGR"
    resize = None
    if getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None):
        side = processor.size.get("shortest_edge") or processor.size["height"]
        crop = getattr(processor, "crop_pct", None) or processor.crop_size["height"] / side
        resize = int(min(size) / min(crop, 1) + 1e-6)
    interpolation = "bicubic" if getattr(processor, "resample", 0) == _BICUBIC else "bilinear"
    return Picture(name, size, colors, _floats(-black * std), _floats(std), resize, interpolation)


def _floats(values: Iterable[Any]) -> list[float]:
    return [round(float(value), 6) + 0.0 for value in values]


def labels_of(model: Any) -> list[str] | None:
    if (config := getattr(model, "pretrained_cfg", None)) is not None:
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if config.get("label_names") or not (subset := infer_imagenet_subset(model)):
            return config.get("label_names") and [*map(str, config["label_names"])]
        return ImageNetInfo(subset).label_descriptions()
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(names, dict) or all(str(x).startswith("LABEL_") for x in names.values()):
        return None
    return [str(names.get(number, "")) for number in range(max(map(int, names)) + 1)]
