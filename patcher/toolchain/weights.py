"""Finds each layer's weights in a .bin file, which has no index, by letting ncnn read them."""

import ctypes
import mmap
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import ncnn
import numpy as np

from patcher.toolchain.param import Layer, as_text

_FP16_TAG = (0x01306B47).to_bytes(4, "little")

_WITH_WEIGHTS = {
    "BatchNorm", "Bias", "Convolution", "Deconvolution", "DeformableConv2D", "Embed", "GRU", "Gemm",
    "GroupNorm", "InnerProduct", "InstanceNorm", "LSTM", "LayerNorm", "MemoryData",
    "MultiHeadAttention", "Normalize", "PReLU", "Padding", "RMSNorm", "RNN", "Scale",
}  # fmt: skip

_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Span:
    start: int
    size: int

    def floats(self, path: Path) -> np.ndarray:
        return np.fromfile(path, np.float32, self.size // 4, offset=self.start)


class _NotingReader(ncnn.DataReader):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file, self.spans = file, list[Span]()

    def read(self, buffer: Any, size: int) -> int:
        self.spans.append(Span(self._file.tell(), size))
        content = self._file.read(size)
        ctypes.memmove(_address(buffer, None), content, len(content))
        return len(content)


def weight_spans(layers: Sequence[Layer], path: Path) -> dict[str, list[Span]]:
    """By layer, each piece that it reads: a 4-byte tag for the storage, or an array."""
    spans = {}
    with path.open("rb") as file:
        for layer in (layer for layer in layers if layer.kind.startswith(tuple(_WITH_WEIGHTS))):
            net, reader = ncnn.Net(), _NotingReader(file)
            net.opt.use_winograd_convolution = False  # which would be slow to set up
            feeds = [Layer("Input", blob, (), (blob,), {}) for blob in layer.inputs]
            net.load_param_mem(as_text([*feeds, layer]))
            net.load_model(reader)
            spans[layer.name] = reader.spans
        if file.read(1):
            raise ValueError(f"{path} has weights that no known layer reads")
    return spans


def tagged_arrays(spans: Sequence[Span], path: Path) -> list[Span]:
    """Those of an fp32 file's spans that follow a tag, and so can be fp16 in another."""
    return [array for tag, array in pairwise(spans) if tag.size == 4 and not tag.floats(path).any()]


def join_spans(pieces: Sequence[tuple[Path, Sequence[Span]]], destination: Path) -> Path:
    with destination.open("wb") as file:
        for path, spans in pieces:
            for span in spans:
                file.write(np.fromfile(path, np.uint8, span.size, offset=span.start).data)
    return destination


def is_stored_in(path: Path, weight: Any) -> bool:
    """Whether the file has the tensor, as float32 or as pnnx cuts it to fp16."""
    values = np.ascontiguousarray(weight.float().numpy())
    cut = (values.view(np.int32) & ~0x1FFF).view(np.float32)
    halves = np.where(np.abs(cut) < 2.0**-14, cut * 0, cut).clip(-65504, 65504).astype(np.float16)
    with _mapped(path) as content:
        return any(content.find(array.tobytes()) >= 0 for array in (values, halves))


def has_fp16(path: Path) -> bool:
    with _mapped(path) as content:
        return any(found.start() % 4 == 0 for found in re.finditer(re.escape(_FP16_TAG), content))


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
