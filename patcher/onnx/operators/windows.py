"""The geometry of a sliding window, which convolutions and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.graph.sizes import is_fixed, same_sizes, settle
from patcher.onnx.operators.registry import choose


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Any]
    after: list[Any]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_even(self) -> bool:
        """Whether PyTorch's layers can do the padding."""
        return is_fixed(*self.before) and same_sizes(self.before, self.after)


def window(
    x: Tensor,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
) -> Window:
    count = len(kernel)
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    if auto_pad in ("NOTSET", "VALID", ""):
        return Window(list(kernel), strides, dilations, pads[:count], pads[count:])
    sizes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [_same_padding(n, (k - 1) * d, s) for n, k, s, d in sizes]
    return Window(list(kernel), strides, dilations, *halves(totals, auto_pad))


def _same_padding(size: int, reach: int, stride: int) -> Any:
    total = reach - (size - 1) % stride
    return settle(total if reach >= stride - 1 else torch.sym_max(total, 0))


def halves(totals: Sequence[Any], auto_pad: str) -> tuple[list[Any], list[Any]]:
    small, large = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return choose(
        "auto_pad", auto_pad, {"SAME_UPPER": (small, large), "SAME_LOWER": (large, small)}
    )
