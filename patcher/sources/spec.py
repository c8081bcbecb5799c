"""The options of each stage, which gets no others."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from patcher.errors import UsageError

# Shares of an output's scale.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2
SOUNDS = {".wav", ".flac", ".ogg", ".mp3"}
MEDIA = SOUNDS | {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_INT4_SLACK = 3


@dataclass(frozen=True)
class Profile:
    """A target as it was asked for. All but the name is from `targets/profiles.toml`."""

    name: str
    checked_by: str  # its class, as module:name
    limits: dict[str, Any]
    runs_here: bool = False  # so that a result depends on more than the model's files
    repeat: int = 0


@dataclass(frozen=True)
class Quantization:
    kind: str
    calibration: Any = field(default=None, repr=False)  # a path, or an iterable of inputs
    max_loss: float = 1  # as a multiple of each goal
    any_length: bool = False  # of a text, whatever the example has
    is_restored: bool = False  # the model came quantised, which sets the ranges and the goal

    @staticmethod
    def of(kind: str | None, calibration: Any, max_loss: float | None) -> "Quantization | None":
        given = {"calibration": calibration, "max_loss": max_loss}
        if kind is None:
            for name in (name for name, value in given.items() if value is not None):
                raise UsageError(f"{name} has no effect without `quantize`")
            return None
        if kind not in ("int8", "int4"):
            raise UsageError(f'quantize must be "int8" or "int4", not {kind!r}')
        if not isinstance(calibration, str | os.PathLike | Iterable | None) or isinstance(
            calibration, Mapping
        ):
            raise UsageError(
                f"calibration must be a path or a list of inputs, not {type(calibration).__name__}"
            )
        if max_loss is not None and not (
            isinstance(max_loss, int | float) and 0 < max_loss < math.inf
        ):
            raise UsageError(f"max_loss must be a number above 0, not {max_loss!r}")
        return Quantization(kind, calibration, max_loss or 1)

    @property
    def bits(self) -> int:
        return int(self.kind.removeprefix("int"))

    @property
    def slack(self) -> float:
        return self.max_loss * (_INT4_SLACK if self.bits == 4 else 1)


@dataclass(frozen=True)
class Normalization:
    """Of a picture's channels, from 0 to 1, as the user states it."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @staticmethod
    def of(mean: Any, std: Any) -> "Normalization":
        means, spreads = _numbers("mean", mean), _numbers("std", std)
        if not all(0 < spread < math.inf for spread in spreads):
            raise UsageError(f"std must be above 0, not {std!r}")
        if not all(map(math.isfinite, means)):
            raise UsageError(f"mean must be finite, not {mean!r}")
        return Normalization(means, spreads)

    def __bool__(self) -> bool:
        return bool(self.mean or self.std)


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    items = given.strip("[]() ").split(",") if isinstance(given, str) else given
    try:
        return (
            ()
            if given is None
            else tuple(map(float, items if isinstance(items, Iterable) else [items]))
        )
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be numbers, such as 0.5,0.5,0.5, not {given!r}") from None


@dataclass(frozen=True)
class CaptureOptions:
    disable: tuple[str, ...] = ()  # the names of patches
    max_count: int | None = None  # the bound on sizes that follow values


@dataclass(frozen=True)
class Tolerances:
    fp16: bool = True  # whether weights are stored so
    given: float | None = None

    def of(self, fp16: bool) -> float:
        default = FP16_TOLERANCE if fp16 else FP32_TOLERANCE
        return default if self.given is None else self.given

    @property
    def here(self) -> float:
        """For the files on this CPU."""
        return self.of(self.fp16)
