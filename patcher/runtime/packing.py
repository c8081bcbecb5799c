"""A manifest's JSON as the bytes that the C++ runtime reads, and that its digest is taken of."""

import struct
from collections.abc import Mapping
from typing import Any

from .digests import digest

INFINITE = "$float"  # the key of an object that stands for a number which JSON lacks


def packed(value: Any) -> bytes:
    """A letter for the kind, and then a double, or a count and so many bytes or items."""
    if value is None:
        return b"n"
    if isinstance(value, str):
        return b"s" + _text(value)
    if isinstance(value, list | tuple):
        return b"l" + struct.pack("<I", len(value)) + b"".join(map(packed, value))
    if not isinstance(value, Mapping):
        return b"d" + struct.pack("<d", value)
    if INFINITE in value:
        return packed(float(value[INFINITE]))
    items = (_text(str(key)) + packed(item) for key, item in value.items())
    return b"m" + struct.pack("<I", len(value)) + b"".join(items)


def digest_of_checked(content: Mapping[str, Any]) -> str:
    """Of the keys that the manifest lists as `checked`, which are all that a run reads."""
    return digest(b"".join(packed(content.get(key)) for key in content["checked"]))


def _text(text: str) -> bytes:
    return struct.pack("<I", len(content := text.encode(errors="replace"))) + content
