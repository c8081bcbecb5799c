"""Reads pnnx's `inputshape`, in its own form and in the ways that people mistype it."""

import math
import re
import unicodedata
from dataclasses import dataclass

from patcher.errors import UsageError, nearest_hint

DYNAMIC_ADVICE = "for a size that varies, give one value in inputshape and another in inputshape2"

_ALIASES = {
    "float32": "f32 fp32 float",
    "float64": "f64 fp64 double",
    "float16": "f16 fp16 half",
    "bfloat16": "bf16",
    "int64": "i64 long",
    "int32": "i32 int",
    "int16": "i16 short",
    "int8": "i8",
    "uint8": "u8",
    "bool": "",
    "complex64": "c64",
    "complex128": "c128",
}
DTYPES = {alias: name for name, others in _ALIASES.items() for alias in [name, *others.split()]}

_SHAPE = re.compile(r"\[([^\[\]]*)\]\s*([A-Za-z][\w.]*)?[\s,;]*")
_BARE_SHAPE = re.compile(r"([\d?](?:[\d\s,?]|[xX*](?=[\s\d?]))*)([A-Za-z][\w.]*)?")
_SPELLINGS = str.maketrans("()\u3010\u3011\u3001\u00d7", "[][],x", "'\"\u2018\u2019\u201c\u201d")


@dataclass(frozen=True)
class InputShape:
    sizes: tuple[int | None, ...]  # None is a size to infer
    dtype: str | None = None  # torch's name for it; None leaves the choice to the model

    def __post_init__(self) -> None:
        if not all(size is None or (isinstance(size, int) and size > 0) for size in self.sizes):
            raise UsageError(_bad_size(list(self.sizes)))


@dataclass(frozen=True)
class SizeLimits:
    """Beyond these, a shape is taken for a slip of the keyboard."""

    elements: int = 1 << 28
    rank: int = 8

    def check(self, shape: InputShape) -> None:
        if (rank := len(shape.sizes)) > self.rank:
            raise UsageError(f"a shape has {rank} axes; --max-rank raises the limit of {self.rank}")
        if (count := math.prod(size or 1 for size in shape.sizes)) > self.elements:
            raise UsageError(
                f"{list(shape.sizes)} has {count:,} elements; "
                f"--max-elements raises the limit of {self.elements:,}"
            )


def parse_shapes(text: str) -> list[InputShape]:
    rest = unicodedata.normalize("NFKC", text).translate(_SPELLINGS).strip()
    if nested := re.fullmatch(r"\[\s*(\[.*\])\s*,?\s*\]", rest, re.DOTALL):  # a list of shapes
        rest = nested[1]
    if bare := _BARE_SHAPE.fullmatch(rest):
        rest = f"[{bare[1]}]{bare[2] or ''}"
    shapes = []
    while match := _SHAPE.match(rest):
        shapes.append(InputShape(_parse_sizes(match[1]), match[2] and parse_dtype(match[2])))
        rest = rest[match.end() :]
    if rest or not shapes:
        raise UsageError(f"cannot read the shapes {text!r}; write [1,3,224,224] or [1,8]i64,[1,8]")
    return shapes


def parse_dtype(text: str) -> str:
    name = str(text).lower().removeprefix("torch.")
    if name not in DTYPES:
        raise UsageError(f"{text!r} is not a dtype{nearest_hint(name, DTYPES, always=True)}")
    return DTYPES[name]


def short_name(dtype: str) -> str:
    name = dtype.removeprefix("torch.")
    return (_ALIASES.get(name, "").split() or [name])[0]


def _parse_sizes(text: str) -> tuple[int | None, ...]:
    if not text.strip():
        return ()
    parts = re.split(
        r"\s*,\s*|(?<=[\d?])\s*[xX*]\s*(?=[\d?])|\s+", text.strip().removesuffix(",").strip()
    )
    if not all(re.fullmatch(r"[0-9]{1,18}|\?|-1|[A-Za-z_]\w*", part) for part in parts):
        raise UsageError(_bad_size(f"[{text}]"))
    return tuple(int(part) if part.isdigit() else None for part in parts)


def _bad_size(shape: object) -> str:
    return f"each size in {shape} must be a positive number, or ? to infer it; {DYNAMIC_ADVICE}"
