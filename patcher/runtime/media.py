"""Pictures and sounds in a prompt. Each kind has a method that gives the features of one piece."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import UsageError
from .prompts import Attachment
from .views import Views, open_picture

PICTURE, SOUND = "picture", "sound"

Arrays = dict[str, np.ndarray]
Tower = Callable[..., Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Medium:
    """The inputs are those of the model's processor. A piece is one picture, tile or sound."""

    token: int
    data: str  # the input with its values
    masks: dict[str, list[int]]  # further inputs; a mask, which may be left out, has these axes
    leading: int = 1  # axes along which the pieces lie, unless the `sizes` say where each ends
    sizes: str | None = None  # the input that has each piece's height and width
    has_frames: bool = False  # before those, which is 1 for a picture
    unit: int = 1  # of which they are multiples
    is_packed: bool = False  # each piece takes as many rows as the product of its sizes
    views: dict[str, Any] | None = None
    placeholder: str = ""  # which the chat template writes for one
    spelling: str = ""  # of the token

    @property
    def inputs(self) -> list[str]:
        return [self.data, *self.masks, *filter(None, [self.sizes])]

    def attachments(self, tower: Tower, given: Mapping[str, Any]) -> list[Attachment]:
        return [self.attachment(tower, piece) for piece in self.pieces(given)]

    def attachment(self, tower: Tower, piece: Arrays) -> Attachment:
        (features,) = tower(**piece).values()
        return Attachment(
            self.token, features, piece[self.data].shape[1] if self.is_packed else None
        )

    def shown(self, tower: Tower, source: Any) -> tuple[list[Attachment], str]:
        """Of one picture, with the text that stands for it."""
        if not self.views:
            raise UsageError(f"these files have no processor's settings, and take only {self.data}")
        views = Views(**self.views)
        values, grid, key = views.of(open_picture(source))
        given = {self.data: values[None] if self.leading > 1 else values, str(self.sizes): [grid]}
        found, text = self.attachments(tower, given), views.wording[key]
        rows = sum(len(each.features) for each in found)
        return found, text.replace(
            self.spelling, self.spelling * (rows // text.count(self.spelling))
        )

    def pieces(self, given: Mapping[str, Any]) -> Iterator[Arrays]:
        """As the method takes them. The data's shape then tells the sizes that vary."""
        data = np.asarray(given[self.data], np.float32)
        arrays: Arrays = {self.data: data}
        for name, axes in self.masks.items():
            if given.get(name) is None and not axes:
                raise UsageError(f"{self.data} needs {name}")
            ones = np.ones([data.shape[axis] for axis in axes if axis < data.ndim], np.int64)
            arrays[name] = ones if given.get(name) is None else np.asarray(given[name])
        if any(x.shape[: self.leading] != data.shape[: self.leading] for x in arrays.values()):
            raise UsageError(f"{' and '.join(arrays)} must be for the same pictures or sounds")
        if self.sizes is None:
            for place in np.ndindex(data.shape[: self.leading]):
                yield {name: x[place][(None,) * self.leading] for name, x in arrays.items()}
            return
        sizes = self._sizes_in(given)
        counts = sizes.prod(1) if self.is_packed else np.ones(len(sizes), int)
        if (total := counts.sum()) != len(data):
            raise UsageError(f"{self.sizes} is for {total} rows of {self.data}, not {len(data)}")
        for (*_, height, width), count, end in zip(sizes, counts, counts.cumsum(), strict=True):
            rows = data[end - count : end]
            blocks = height // self.unit, width // self.unit, -1
            yield {
                self.data: rows.reshape(blocks) if self.is_packed else rows[..., :height, :width]
            }

    def _sizes_in(self, given: Mapping[str, Any]) -> np.ndarray:
        if given.get(str(self.sizes)) is None:
            raise UsageError(f"{self.data} needs {self.sizes}")
        sizes = np.asarray(given[str(self.sizes)])
        if (
            sizes.dtype.kind not in "iu"
            or sizes.shape[1:] != (2 + self.has_frames,)
            or (sizes[:, :-2] != 1).any()
            or (sizes[:, -2:] % self.unit).any()
            or (sizes < 1).any()
        ):
            raise UsageError(
                f"each row of {self.sizes} must be {'1 and then ' * self.has_frames}two multiples "
                f"of {self.unit}; got {sizes.tolist()}"
            )
        return sizes
