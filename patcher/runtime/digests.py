"""A checksum that tells an export's files from damaged ones, and from those of another export.

It has to take a small part of the time that ncnn takes to load the same bytes, which rules out
the standard library's hashes. It is no defence against deliberate changes. The C++ runtime has the
same arithmetic.
"""

import codecs
from pathlib import Path
from typing import Any

import numpy as np

# A word has half the bits of its key. With all 64, changes to two words' top bits would cancel.
_WORDS = 1024  # of 32 bits, in a block
_BLOCK = 4 * _WORDS
_ODD = np.uint64(0x9E3779B97F4A7C15)


def digest_of(path: Path) -> str:
    if path.name.endswith((".param", ".json")) or not path.stat().st_size:
        return digest(plain_text(path.read_bytes()))
    return digest(np.memmap(path, mode="r"))


def digest(content: Any) -> str:
    """`content` is bytes or a mapped file. All sums are modulo 2^64, with zeros after the end."""
    whole = len(content) // _BLOCK
    last = bytes(content[whole * _BLOCK :]).ljust(_BLOCK, b"\0")
    parts = np.frombuffer(content, "<u4", whole * _WORDS), np.frombuffer(last, "<u4")
    sums = np.concatenate([np.einsum("ij,j", x.reshape(-1, _WORDS), _keys(_WORDS)) for x in parts])
    return f"{len(content)}:{int(_mixed(sums) @ _keys(len(sums))):016x}"


def plain_text(content: bytes) -> bytes:
    """Git and editors may change a text's line endings, or put a byte order mark before it."""
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"")


def _keys(count: int) -> np.ndarray:
    """They are odd, so a change to any one word changes the sum."""
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = (words ^ words >> np.uint64(32)) * _ODD
    return words
