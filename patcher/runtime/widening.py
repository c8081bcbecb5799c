"""Widens 4-bit matrices to 8 bits as they load. ncnn has fast kernels only for the wider form."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FOUR_BITS, EIGHT_BITS = 400, 800  # a Gemm's setting 18, for blocks of 32
_ALIGNMENT = 4


def widened_layers(param: bytes) -> bytes:
    return re.sub(rb"(?m)^(Gemm .* 18=)%d\b" % FOUR_BITS, rb"\g<1>%d" % EIGHT_BITS, param)


def widened_weights(path: Path, matrices: Sequence[Sequence[int]]) -> bytes:
    """Each matrix has its offset in the file, its rows and its width. They stand in order."""
    content, parts, done = np.memmap(path, np.int8, "r"), list[Any](), 0
    for offset, rows, width in matrices:
        size = rows * ((width + 1) // 2)
        pairs = content[offset : offset + size].reshape(rows, -1)
        whole = np.stack([pairs << 4, pairs], -1).reshape(rows, -1)[:, :width] >> 4
        parts += [content[done:offset].data, whole.data, bytes(-whole.size % _ALIGNMENT)]
        done = offset + size + -size % _ALIGNMENT
    return b"".join([*parts, content[done:].data])
