"""A model with 16-bit weights is exported in float32, so its own casts must lead there too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HALF_PRECISION = (torch.float16, torch.bfloat16)


class HalfAsFloat(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = Tensor.float if function in (Tensor.half, Tensor.bfloat16) else function
        return function(*map(_widened, args), **{k: _widened(x) for k, x in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_PRECISION else value
