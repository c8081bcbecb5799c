"""A model library with two things that no graph can hold. NumPy plays its compiled kernels."""

import numpy as np
import torch
from torch import Tensor, nn

_operators = torch.library.Library("example", "DEF")
_operators.define("snake(Tensor x, float alpha) -> Tensor")
_operators.impl(
    "snake", lambda x, a: torch.from_numpy(x.numpy() + np.sin(a * x.numpy()) ** 2 / a), "CPU"
)
torch.library.register_fake("example::snake", lambda x, alpha: torch.empty_like(x))


class Limiter(nn.Module):
    def gain(self, x: Tensor) -> Tensor | float:
        peak = x.abs().max().item()
        return 1 / peak if peak > 1 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.example.snake(x * self.gain(x), 2.0)


def limiter() -> tuple[nn.Module, Tensor]:
    return Limiter(), torch.linspace(-3, 2, 64)[None]
