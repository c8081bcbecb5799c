"""What the user asked for, the same from Python, the command line and pyproject.toml."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from patcher.errors import UsageError

DEFAULT_TIMEOUT = 1800.0
# Shares of an output's scale.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2
GENERATE = "generate"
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
    def of(
        kind: str | None, calibration: Any, max_loss: float | None, task: str | None
    ) -> "Quantization | None":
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
        return Quantization(kind, calibration, max_loss or 1, task == GENERATE)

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
class ExportSpec:
    fp16: bool = True
    tolerance: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    disable: tuple[str, ...] = ()
    targets: tuple[Profile, ...] = ()
    repeat: int | None = None  # by default, as often as a target asks
    record_layers: bool = False
    state: Mapping[str, str] = field(default_factory=dict)  # each input with its next value
    task: str | None = None
    quantization: Quantization | None = None
    max_count: int | None = None  # the bound on sizes that follow values
    profile: bool = False
    on_step: Callable[[str], None] = field(default=lambda step: None, repr=False)

    def __post_init__(self) -> None:
        for name, value in (("tolerance", self.tolerance), ("timeout", self.timeout)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a finite number that is not negative: {value!r}")
        is_table = isinstance(self.state, Mapping)
        if not is_table or not all(isinstance(x, str) for pair in self.state.items() for x in pair):
            raise UsageError(f"state must map input names to output names, not {self.state!r:.60}")
        if self.task not in (None, GENERATE):
            raise UsageError(f'task must be "{GENERATE}", or left out, not {self.task!r}')
        if self.task and self.state:
            raise UsageError("task=generate finds the model's state itself; leave `state` out")
        if self.max_count is not None and not (type(self.max_count) is int and self.max_count > 0):
            raise UsageError(f"max_count must be a whole number above 0, not {self.max_count!r}")
        if self.repeats < 0 or self.repeats == 1:
            raise UsageError(f"repeat must be 0, or a number of runs from 2 on, not {self.repeat}")

    @property
    def repeats(self) -> int:
        asked = max((target.repeat for target in self.targets), default=0)
        return asked if self.repeat is None else self.repeat

    def tolerance_for(self, fp16: bool) -> float:
        default = FP16_TOLERANCE if fp16 else FP32_TOLERANCE
        return default if self.tolerance is None else self.tolerance
