"""Pictures and sounds as a model's inputs, by its own preprocessing where it brings one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import UsageError, summarize
from patcher.runtime.audio import read_sound
from patcher.runtime.pictures import Picture
from patcher.runtime.tokenizer import Tokenizer
from patcher.runtime.views import Unreadable, open_picture
from patcher.sources.inputshape import InputShape
from patcher.sources.picture_fit import fitted_picture
from patcher.sources.spec import SOUNDS, Normalization

_USUAL_RATE = 16_000


def hub_part(model: Any, reader: str, **options: Any) -> Any:
    """A tokenizer or a processor from where a transformers model came."""
    import transformers

    revision = getattr(model, "hub_revision", None)
    return getattr(transformers, reader).from_pretrained(
        model.name_or_path, trust_remote_code=False, revision=revision, **options
    )


def is_picture(x: Tensor) -> bool:
    return x.ndim in (3, 4) and x.shape[-3] in (1, 3) and x.is_floating_point()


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
        with suppress(Exception):  # it has no preprocessing, or none that works here
            from PIL import Image

            prepare = self._picture_reader if self.knows_pictures else None
            found = prepare and fitted_picture(
                name, [height, width], lambda x: prepare(Image.fromarray(x)).numpy()
            )
        return found if found and len(found.mean) == channels else None

    def described_sound(self) -> dict[str, Any] | None:
        """For a model that takes the samples themselves."""
        with suppress(UsageError, AttributeError):
            if [*self.example][:1] == ["input_values"] and self.example["input_values"].ndim == 2:
                features = self._features
                return {"rate": features.sampling_rate, "is_normalized": features.do_normalize}
        return None

    def described_text(self, path: Path) -> dict[str, Any] | None:
        """It writes the model's tokenizer, if that gives transformers' ids by itself."""
        with suppress(Exception):  # it has none, or none that works here
            own, probe = self.from_hub("AutoTokenizer"), "A sample, with 2 commas and Größe"
            wanted = own(probe).input_ids
            path.write_text(own.backend_tokenizer.to_str(), encoding="utf-8")
            has_words = own.decode(wanted, skip_special_tokens=True).strip()
            if has_words and Tokenizer(path, {}).prompt(probe) == wanted:
                return {"pad_id": own.pad_token_id or 0}
        return None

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


def labels_of(model: Any) -> list[str] | None:
    if (config := getattr(model, "pretrained_cfg", None)) is not None:
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if not (names := config.get("label_names")) and (subset := infer_imagenet_subset(model)):
            return ImageNetInfo(subset).label_descriptions()
        names = dict(enumerate(names)) if isinstance(names, list) else names
    else:
        names = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(names, dict) or all(str(x).startswith("LABEL_") for x in names.values()):
        return None
    by_number = {int(number): str(name) for number, name in names.items()}
    return [by_number.get(number, "") for number in range(max(by_number) + 1)]
