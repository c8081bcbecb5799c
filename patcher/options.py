"""The settings of one run, shared by the Python functions and the command line."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from patcher.errors import UsageError
from patcher.profiles import Target

DEFAULT_TIMEOUT = 1800.0
# Shares of an output's scale. pnnx cuts weights to fp16, so each is off by up to 1e-3.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Options:
    fp16: bool = True
    tolerance: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    disable: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    repeat: int = 0
    record_layers: bool = False
    on_step: Callable[[str], None] = field(default=lambda step: None, repr=False)

    def __post_init__(self) -> None:
        for name, value in (("tolerance", self.tolerance), ("timeout", self.timeout)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a finite number that is not negative: {value!r}")
        if self.repeat < 0 or self.repeat == 1:
            raise UsageError(f"repeat must be 0, or a number of runs from 2 on, not {self.repeat}")

    @property
    def wants_vulkan(self) -> bool:
        return any(target.is_ncnn for target in self.targets)

    @property
    def other_runtimes(self) -> tuple[Target, ...]:
        """The targets that take no ncnn files."""
        return tuple(target for target in self.targets if not target.is_ncnn)

    def tolerance_for(self, fp16: bool) -> float:
        default = FP16_TOLERANCE if fp16 else FP32_TOLERANCE
        return default if self.tolerance is None else self.tolerance
