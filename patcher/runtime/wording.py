"""Puts the manifest's conditions on sizes as a person would."""

import re

from .manifest import Blob, Ports

_IMAGE_AXES = {2: "height", 3: "width"}
_IMAGE_CHANNELS = (1, 3, 4)
_PHRASES = {
    r"(\w+) % (\d+) == 0": r"\1 is a multiple of \2",
    r"(\w+) % (\d+) == (\d+)": r"\1 is \3 more than a multiple of \2",
    r"(\w+) % (\d+) < (\d+)": r"\1 is less than \3 past a multiple of \2",
    r"(.+) <= (.+)": r"\1 is at most \2",
    r"(.+) >= (.+)": r"\1 is at least \2",
}


def in_words(formula: str, ports: Ports) -> str:
    """Such as "the height of image is a multiple of 32". Unknown forms stay formulas."""
    text = formula
    for pattern, phrase in _PHRASES.items():
        if match := re.fullmatch(pattern, text):
            text = match.expand(phrase)
            break
    return re.sub(r"\bsize\d+\b", lambda size: _name_of(size[0], ports), text)


def written_shape(blob: Blob) -> str:
    return f"[{', '.join(map(str, blob.shape))}]"


def _name_of(size: str, ports: Ports) -> str:
    for blob in (blob for blob in ports.inputs if size in blob.shape):
        axis = blob.shape.index(size)
        if len(blob.shape) == 4 and blob.shape[1] in _IMAGE_CHANNELS and axis in _IMAGE_AXES:
            return f"the {_IMAGE_AXES[axis]} of {blob.name}"
        return f"axis {axis} of {blob.name}"
    return size
