"""The steps that programs are made of. Each is Python source, so that a failure can be printed.

`x` is the value so far, and `y` an earlier one. A step that PyTorch rejects is drawn again.
"""

from collections.abc import Callable
from random import Random

Shape = tuple[int, ...]


def _layout(rng: Random, shape: Shape, dim: int) -> list[str]:
    return [
        f"x.movedim({dim}, {rng.randrange(len(shape))})",
        f"x.unsqueeze({dim})",
        f"x.squeeze({dim})",
        f"x.flatten({dim})",
        f"x.flatten(0, {dim})",
        f"x.unflatten({dim}, (-1, 2))",
        f"x.flip({dim})",
        f"x.roll({rng.choice([-5, -1, 2])}, {dim})",
    ]


def _parts(rng: Random, shape: Shape, dim: int) -> list[str]:
    start, stop = rng.choice([None, 1, -4, -9]), rng.choice([None, -1, 2, 9])
    places = [rng.randrange(min(shape[dim], 3)) for _ in range(3)]
    return [
        f"x[{':, ' * dim}{start}:{stop}:{rng.choice([1, 1, 2])}]",
        f"x.narrow({dim}, 0, (x.shape[{dim}] + 1) // 2)",
        f"x.select({dim}, -1)",
        f"x.index_select({dim}, torch.tensor({places}))",
        f"x.unfold({dim}, 3, 2).mean(-1)",
        f"torch.cat([y, x], {dim})",
        f"torch.stack([x, x.cos()], {dim})",
        f"x.repeat_interleave(3, {dim})",
    ]


def _arithmetic(rng: Random, shape: Shape, dim: int) -> list[str]:
    return [
        f"x {rng.choice('+-*')} y",
        "x / (2 + y.sin())",
        f"x * weights({shape[-1]})",
        f"x / x.shape[{dim}]",
        "x + torch.arange(x.shape[-1]) * 0.1",
        f"F.{rng.choice(['gelu', 'silu', 'softplus', 'leaky_relu', 'hardswish'])}(x)",
        "x.clamp(-1, 2)",
    ]


def _decisions(rng: Random, shape: Shape, dim: int) -> list[str]:
    return [
        f"((x * 9).round() / {rng.choice([3, 7])}).floor()",
        "((x * 5).long() % 3).float()",
        "torch.where(y > 0.25, x, -x)",
        f"x.max({dim}, keepdim=True).indices + x",
        f"x.sort({dim}, descending=True).values",
        f"x.topk(2, {dim}).values",
        f"(x > 0.25).cumsum({dim}).float()",
        "x.triu()",
    ]


def _statistics(rng: Random, shape: Shape, dim: int) -> list[str]:
    reduction = rng.choice(["sum", "mean", "amax", "logsumexp"])
    return [
        f"x.{reduction}({dim}, {rng.random() < 0.5})",
        f"x.softmax({dim})",
        f"x.cumsum({dim})",
        f"F.normalize(x + 3, dim={dim})",
        f"x - x.amin({dim}, True)",
    ]


def _layers(rng: Random, shape: Shape, dim: int) -> list[str]:
    n, kernel, stride = min(max(len(shape) - 2, 1), 3), rng.randint(2, 3), rng.randint(1, 2)
    filters = f"weights(4, {shape[min(1, len(shape) - 1)]}{f', {kernel}' * n})"
    pool = f"{rng.choice(['avg', 'max'])}_pool{n}d"
    mode = rng.choice(["nearest", ("linear", "bilinear", "trilinear")[n - 1]])
    return [
        f"F.linear(x, weights(5, {shape[-1]}))",
        "x @ x.mT",
        f"F.conv{n}d(x, {filters}, stride={stride}, padding=1)",
        f"F.{pool}(x, {kernel}, {stride}, 1, ceil_mode={rng.random() < 0.5})",
        f"F.adaptive_{pool}(x, {rng.randint(1, 3)})",
        f"F.interpolate(x, scale_factor={rng.choice([0.75, 2, 2.5])}, mode={mode!r})",
        f"F.pad(x, (2, 1), {rng.choice(['constant', 'replicate', 'reflect'])!r})",
        f"F.scaled_dot_product_attention(x, x, x, is_causal={rng.random() < 0.5})",
    ]


_KINDS: list[Callable[[Random, Shape, int], list[str]]] = [
    _layout, _parts, _arithmetic, _decisions, _statistics, _layers
]  # fmt: skip


def random_step(rng: Random, shape: Shape) -> str:
    return rng.choice(rng.choice(_KINDS)(rng, shape, rng.randrange(len(shape))))
