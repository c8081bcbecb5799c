"""What the user asked for, the same from Python, the command line and pyproject.toml."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from patcher.errors import UsageError

DEFAULT_TIMEOUT = 1800.0
# Shares of an output's scale.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Profile:
    """A target as it was asked for. All but the name is from `targets/profiles.toml`."""

    name: str
    checked_by: str  # its class, as module:name
    limits: dict[str, Any]
    runs_here: bool = False  # so that a result depends on more than the model's files
    repeat: int = 0


@dataclass(frozen=True)
class ExportSpec:
    fp16: bool = True
    tolerance: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    disable: tuple[str, ...] = ()
    targets: tuple[Profile, ...] = ()
    repeat: int = 0
    record_layers: bool = False
    state: Mapping[str, str] = field(default_factory=dict)  # each input with its next value
    on_step: Callable[[str], None] = field(default=lambda step: None, repr=False)

    def __post_init__(self) -> None:
        for name, value in (("tolerance", self.tolerance), ("timeout", self.timeout)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a finite number that is not negative: {value!r}")
        is_table = isinstance(self.state, Mapping)
        if not is_table or not all(isinstance(x, str) for pair in self.state.items() for x in pair):
            raise UsageError(f"state must map input names to output names, not {self.state!r:.60}")
        if self.repeat < 0 or self.repeat == 1:
            raise UsageError(f"repeat must be 0, or a number of runs from 2 on, not {self.repeat}")

    def tolerance_for(self, fp16: bool) -> float:
        default = FP16_TOLERANCE if fp16 else FP32_TOLERANCE
        return default if self.tolerance is None else self.tolerance
