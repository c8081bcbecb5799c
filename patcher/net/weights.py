"""The arrays of a .bin file."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

FP32, FP16, INT8 = np.dtype("<f4"), np.dtype("<f2"), np.dtype("i1")

_TAGS: dict[np.dtype, bytes] = {
    FP32: b"\0\0\0\0",
    FP16: b"\x47\x6b\x30\x01",
    INT8: b"\x38\x4b\x0d\x00",
}
_ALIGNMENT = 4
# Elements that are converted at a time. For more, torch wakes its threads, and on a busy machine
# it waits for them far longer than it works.
_CHUNK = 1 << 15


@dataclass(frozen=True)
class Slot:
    """An array that a layer reads. A tag before it lets it be stored in other types than fp32."""

    count: int
    is_tagged: bool = False


@dataclass(frozen=True)
class Weight:
    """A weight from a file is mapped only while its values are in use."""

    load: Callable[[], np.ndarray]
    slot: Slot
    dtype: np.dtype = FP32  # as it is stored

    @staticmethod
    def of(values: np.ndarray, is_tagged: bool = False) -> "Weight":
        return Weight(values.ravel, Slot(values.size, is_tagged), values.dtype)

    @staticmethod
    def read(file: BinaryIO, slot: Slot) -> "Weight":
        """Leaves `file` at the next array."""
        tag = file.read(_ALIGNMENT) if slot.is_tagged else _TAGS[FP32]
        dtype = next((dtype for dtype, known in _TAGS.items() if known == tag), None)
        if dtype is None:
            raise ValueError(f"an array has the unknown tag {tag!r}")
        load = partial(np.memmap, file.name, dtype, "r", file.tell(), slot.count)
        size = slot.count * dtype.itemsize
        file.seek(size + -size % _ALIGNMENT, 1)
        return Weight(load, slot, dtype)

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self.load())

    @property
    def tag_bytes(self) -> int:
        return _ALIGNMENT if self.slot.is_tagged else 0

    @property
    def stored_bytes(self) -> int:
        size = self.slot.count * self.dtype.itemsize
        return self.tag_bytes + size + -size % _ALIGNMENT

    def in_fp16(self) -> "Weight":
        """Rounded to nearest when it is written, if ncnn lets this array be fp16."""
        return replace(self, dtype=FP16) if self.slot.is_tagged and self.dtype == FP32 else self

    def write(self, file: BinaryIO) -> None:
        if self.slot.is_tagged:
            file.write(_TAGS[self.dtype])
        values = self.values
        for start in range(0, values.size, _CHUNK):
            file.write(_converted(values[start : start + _CHUNK], self.dtype).data)
        file.write(bytes(-values.size * self.dtype.itemsize % _ALIGNMENT))


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if (values.dtype, dtype) != (FP32, FP16):
        return values.astype(dtype, copy=False)
    import torch  # which rounds ten times as fast as numpy; the processes that run ncnn lack it

    return torch.from_numpy(values.copy()).half().numpy()


# These two search a file's bytes, so they also work where a layer's layout is not known.


def has_fp16(path: Path) -> bool:
    with _mapped(path) as content:
        place = content.find(_TAGS[FP16])
        while place > 0 and place % _ALIGNMENT:
            place = content.find(_TAGS[FP16], place + 1)
        return place >= 0


def is_stored_in(path: Path, values: np.ndarray) -> bool:
    """Whether the file has them as fp32, rounded to fp16, or cut to fp16 as stock pnnx does."""
    values = np.ascontiguousarray(values, FP32)
    cut = (values.view(np.int32) & ~0x1FFF).view(FP32)
    cut = np.where(np.abs(cut) < 2.0**-14, cut * 0, cut)
    forms = values, *(x.clip(-65504, 65504).astype(FP16) for x in (values, cut))
    with _mapped(path) as content:
        return any(content.find(form.tobytes()) >= 0 for form in forms)


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
