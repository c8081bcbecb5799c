"""Values that lie exactly on a step, where a last bit decides the result."""

import torch
import torch.nn.functional as F

from rule_cases.kit import case, signed


def every(values):
    return lambda: values[torch.randperm(len(values))]


PIXELS = every(torch.arange(256.0))

case(
    "exact_division exact_reciprocal exact_mean",
    lambda x, y: (
        (x / 255 * 255).to(torch.uint8),
        (x / 7).floor(),
        ((x / 5).frac() * 5).long(),
        x / 255 >= 0.2,
        x * (1 / 255) >= 0.2,
        (x * (y + 1) / (y + 1)).long(),
        (x + 1).reciprocal() <= 0.2,
        torch.stack([x, x + 3, x + 6]).mean(0).floor(),
        ((x - 99.5) / (y % 2)).clamp(-5, 5),
    ),
    *(PIXELS, PIXELS),
)
case(
    "exact_running_sum",
    lambda x: (x * 0.1).cumsum(0).floor(),
    lambda: torch.ones(3000),
)
case(
    "exact_log2 exact_log10 exact_power exact_exp2",
    lambda twos, tens, n: (
        twos.log2().floor(),
        twos.log2().ceil(),
        tens.log10().long(),
        (3**n).floor(),
        n.exp2().ceil(),
    ),
    every(2 ** torch.arange(-20.0, 21)),
    every(10 ** torch.arange(8.0)),
    every(torch.arange(13.0)),
)
case(
    "exact_grid_sample",
    lambda x, far, halves: (
        F.grid_sample(x, far, padding_mode="reflection", align_corners=False),
        F.grid_sample(x, far, padding_mode="reflection", align_corners=True),
        F.grid_sample(x, halves, "nearest", align_corners=False),
    ),
    signed(1, 2, 4, 8),
    signed(1, 5, 7, 2, scale=4),
    lambda: torch.randint(-4, 5, (1, 5, 7, 2)) / 4,
)
case("exact_mish", lambda x: F.mish(x.masked_fill(x < -1, -1e9)), signed(37))
case(
    "wrapping_arithmetic",
    lambda a, b: ((a * b + a).float(), (-a).float(), (a.to(torch.int8) - 100).float()),
    *[lambda: torch.randint(256, (37,), dtype=torch.uint8)] * 2,
)
case(
    "reciprocal inverse_root log1p",
    lambda x: (x.reciprocal(), x.rsqrt(), (x - 1).log1p()),
    every(torch.arange(37.0) % 5),
)
case(
    "attention_with_infinite_mask",
    lambda x, keep: F.scaled_dot_product_attention(x, x, x, keep.log()),
    signed(1, 2, 4, 8),
    lambda: torch.ones(4, 4).tril(-1)[torch.randperm(4)],
)
