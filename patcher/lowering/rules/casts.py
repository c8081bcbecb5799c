"""Changes of dtype. Every value is float32 in ncnn, so a cast changes values or nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import run_nodes
from patcher.graph.exactness import NARROW
from patcher.graph.ir import type_of
from patcher.lowering.native import NATIVE, Kind
from patcher.lowering.operands import is_float, made_by, result_type, tensor_of, upstream
from patcher.lowering.rules.gather import take_along
from patcher.plugins import rule

aten = torch.ops.aten

_APPROXIMATE = {
    getattr(aten, name).default
    for name in ["exp", "log", "log10", "log1p", "reciprocal", "rsqrt", "sqrt"]
} | {aten.div.Tensor}
_TABLE_REACH = 4096
_SPARE_BITS = {torch.bfloat16: 16}


@rule(
    aten.to, aten._to_copy, aten.type_as,
    why="ncnn has no casts",
    limits="a cast to float16 keeps float32's precision",
)  # fmt: skip
def cast(x: Tensor, *args: Any, **options: Any) -> Tensor:
    dtype = result_type().dtype
    if dtype == x.dtype or x.dtype == torch.bool:
        return x
    if dtype == torch.bool:
        return x != 0
    if dtype in _SPARE_BITS:
        return _rounded(x.float(), _SPARE_BITS[dtype])
    if dtype.is_floating_point:
        return x
    return _wrapped(_truncated(x) if x.is_floating_point() else x, dtype)


def _truncated(x: Tensor) -> Tensor:
    """ncnn's division and logarithm are a little off, which loses a whole step on a boundary."""
    quotient = made_by(x, aten.div.Tensor)
    if quotient and not any(map(is_float, quotient)):
        return torch.div(quotient[0], quotient[1], rounding_mode="trunc")
    if not (chain := _function_of_integers(x)):
        return x.trunc()
    # Such as the buckets of relative positions: PyTorch's own answers are looked up.
    integers, function = chain
    table = function(torch.arange(-_TABLE_REACH, _TABLE_REACH + 1)).long()
    places = integers.float().clamp(-_TABLE_REACH, _TABLE_REACH) + _TABLE_REACH
    looked_up = take_along(table.float(), 0, places)
    return torch.where(integers.float().abs() <= _TABLE_REACH, looked_up, x.trunc())


def _function_of_integers(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """If `x` is an inexact formula of one integer tensor: that tensor, and the formula."""

    def is_step(node: Node) -> bool:
        kind = NATIVE[node.target].kind if node.target in NATIVE else None
        return kind in (Kind.POINTWISE, Kind.BINARY) and type_of(node).dtype.is_floating_point

    nodes = sorted(upstream(x, is_step))
    sources = [node for node in nodes if not is_step(node)]
    if len(sources) != 1 or type_of(sources[0]).dtype.is_floating_point:
        return None
    if not any(node.target in _APPROXIMATE for node in nodes):
        return None

    def formula(values: Tensor) -> Tensor:
        def compute(node: Any, args: Any, kwargs: Any) -> Tensor:
            return values if node in sources else node.target(*args, **kwargs)

        return dict(run_nodes(nodes, compute))[nodes[-1]]

    return tensor_of(sources[0]), formula


def _wrapped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Whole numbers, as a narrow integer dtype would hold them."""
    if dtype not in NARROW:
        return x
    limits = torch.iinfo(dtype)
    return (x.float() - limits.min) % 2**limits.bits + limits.min


def _rounded(x: Tensor, bits: int) -> Tensor:
    """Drops the last bits of each value, by Veltkamp's splitting."""
    bounded = x.clamp(-1e30, 1e30)
    scaled = bounded * (2**bits + 1)
    return x + (scaled - (scaled - bounded) - bounded)
