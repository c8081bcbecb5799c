"""Forms that give PyTorch's very bits, for values that a rounding or a comparison will read.

They take more layers, so `graph/exactness.py` names the few calls that get them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from patcher.graph.exactness import MOVES, NARROW, NARROW_ARITHMETIC, is_float
from patcher.graph.ir import family_of
from patcher.lowering.bounds import SMALLEST
from patcher.lowering.operands import (
    axes,
    is_constant,
    replaced_operator,
    result_type,
    upstream,
    with_rank,
)
from patcher.lowering.rules import exact_rule
from patcher.lowering.rules.arithmetic import through_zero
from patcher.lowering.rules.creation import as_tensor
from patcher.lowering.rules.gather import take_along
from patcher.lowering.rules.logic import below
from patcher.lowering.simplify import unexpanded
from patcher.lowering.special_values import HUGE, blown_up, holds_infinity, poles_handled

aten = torch.ops.aten

_SPLITTER = 2**12 + 1
_LEVELS = 3
_LARGEST_SPLIT = 1e30
_NEAREST, _REFLECTION = 1, 2  # of `grid_sampler`
_APPROXIMATE = "ncnn's is a last place off, which a rounding or a comparison makes a whole step"


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two numbers of 12 bits that add up to `x`, so that their products are exact."""
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


@poles_handled()
def exact_quotient(a: Tensor, b: Tensor) -> Tensor:
    """ncnn's quotient, corrected by what it leaves over, which Dekker's product gives exactly.

    `b` has no zeros.
    """
    if is_constant(b) and bool((b.frexp().mantissa.abs() == 0.5).all()):
        return a * b.reciprocal()
    rough = a / b
    q, d = (x.clamp(-_LARGEST_SPLIT, _LARGEST_SPLIT) for x in (rough, b))
    (q_high, q_low), (d_high, d_low), product = _halves(q), _halves(d), q * d
    lost = q_high * d_high - product + q_low * d_high
    if not is_constant(d_low) or d_low.any():
        lost = lost + q_high * d_low + q_low * d_low
    return rough + ((a.clamp(-HUGE, HUGE) - product - lost) / b).clamp(-1, 1)


@exact_rule(aten.div, aten.true_divide, why=_APPROXIMATE)
def exact_division(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return NotImplemented
    a, b = as_tensor(a).float(), as_tensor(b).float()
    if is_constant(b):
        return exact_quotient(a, b) if (b.isfinite() & (b != 0)).all() else NotImplemented
    return through_zero(lambda divisor: exact_quotient(a, divisor), b)


@exact_rule(aten.reciprocal, why=_APPROXIMATE)
def exact_reciprocal(x: Tensor) -> Tensor:
    return exact_division(1, x)


@exact_rule(aten.mean, why=_APPROXIMATE)
def exact_mean(x: Tensor, dims: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    count = math.prod(x.shape[dim] for dim in axes(x, dims))
    return exact_quotient(x.float().sum(axes(x, dims), keepdim), as_tensor(count).float())


@exact_rule(aten.cumsum, why="PyTorch adds in float64, and a phase would drift in float32")
def exact_running_sum(x: Tensor, dim: int, dtype: Any = None) -> Any:
    """Adding and removing a large number rounds to multiples of its last place, which sum exactly.

    What that leaves over is split again.
    """
    if not (x.ndim and x.is_floating_point()):
        return NotImplemented
    rest, sums = x.float(), []
    for _ in range(_LEVELS):
        large = rest.abs().sum(dim, keepdim=True) * 4
        sums.append((coarse := rest + large - large).cumsum(dim))
        rest = rest - coarse
    return sum(reversed(sums), rest.cumsum(dim))


def _whole_power(base: float, exponent: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest whole exponent whose power is a normal float32, and that power."""
    reach = int(math.log(1 / SMALLEST, base))
    whole = exponent.round().clamp(-reach, reach)
    powers = base ** torch.arange(-reach, reach + 1, dtype=torch.float64)
    return whole, take_along(powers.float(), 0, whole + reach)


def _logarithm(base: int, x: Tensor) -> Tensor:
    """The logarithm of 1 is exact, so that of every whole power is."""
    x = x.float()
    whole, power = _whole_power(base, x.clamp(SMALLEST, HUGE).log() / math.log(base))
    return whole + exact_quotient(x, power).log() / math.log(base)


@exact_rule(aten.log2, why=_APPROXIMATE)
def exact_log2(x: Tensor) -> Tensor:
    return _logarithm(2, x)


@exact_rule(aten.log10, why=_APPROXIMATE)
def exact_log10(x: Tensor) -> Tensor:
    return _logarithm(10, x)


@exact_rule(aten.pow, why=_APPROXIMATE, limits="a constant base of at least 2")
def exact_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, Tensor) and is_constant(base) and base.ndim == 0:
        base = base.item()
    if not isinstance(base, int | float) or not 2 <= base < 1 / SMALLEST:
        return NotImplemented
    whole, power = _whole_power(base, exponent := as_tensor(exponent).float())
    return power * ((exponent - whole) * math.log(base)).exp()


@exact_rule(aten.exp2, why=_APPROXIMATE)
def exact_exp2(x: Tensor) -> Tensor:
    return exact_power(2, x)


@exact_rule(
    aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d,
    why="ncnn reflects a grid only once, and rounds a half upwards",
)  # fmt: skip
def exact_grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Any:
    if mode != _NEAREST and padding != _REFLECTION:
        return NotImplemented
    if padding == _REFLECTION:
        grid = (grid + 1 - ((grid + 1) * 0.25).round() * 4).abs() - 1
    if mode == _NEAREST:
        sizes = torch.stack([as_tensor(size).float() for size in reversed(x.shape[2:])])
        pixels = (grid + 1) * ((sizes - 1) * 0.5) if aligned else (grid + 1) * (sizes * 0.5) - 0.5
        grid, aligned = (pixels.round() * 2 + 1) / sizes - 1, False
    return aten.grid_sampler(x, grid, mode, padding, aligned)


@exact_rule(aten.mish, why="ncnn's mish is off by 6e-8 of x, which shows where x is far below zero")
def exact_mish(x: Tensor) -> Tensor:
    return aten.mish(x.clamp(min=-30.0))


@exact_rule(*NARROW_ARITHMETIC, why="ncnn holds a narrow integer in a float, which does not wrap")
def wrapping_arithmetic(*operands: Any, **options: Any) -> Any:
    if (dtype := result_type().dtype) not in NARROW:
        return NotImplemented
    wide = (x.long() if isinstance(x, Tensor) else x for x in operands)
    return replaced_operator()(*wide, **options).to(dtype)


@exact_rule(aten.scaled_dot_product_attention, why="a row that a mask hides whole is NaN in ncnn")
def attention_with_infinite_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **options: Any
) -> Any:
    if mask is None or not mask.is_floating_point() or not _may_hide_rows(mask):
        return NotImplemented
    mask = unexpanded(with_rank(mask, q.ndim))
    # A quarter of the lowest finite float is above this.
    sees_any = below(-0.9e38, (mask * 0.25).clamp(min=-1e38).amax(-1, keepdim=True))
    mask = torch.maximum(mask, blown_up(-sees_any))
    return aten.scaled_dot_product_attention(q, k, v, mask, *rest, **options) * sees_any


def _may_hide_rows(mask: Tensor) -> bool:
    """Whether the values of an input can put minus infinity into it."""
    inputs = (x for x in upstream(mask, lambda node: True) if x.op == "placeholder")
    moved = upstream(mask, lambda node: family_of(node) in MOVES)
    is_given = any(x.op == "placeholder" and is_float(x) for x in moved)
    return is_given or (holds_infinity(mask) and next(inputs, None) is not None)
