"""Input makers, and the table of cases. Odd sizes run both ncnn's SIMD bodies and their tails."""

import math

import numpy as np
import torch

aten = torch.ops.aten
INF = math.inf
CASES = {}


def case(rules, function, *draws):
    """`rules` names the rules that the function must reach."""
    CASES[rules] = function, draws


def signed(*shape, scale=1.0):
    return lambda: torch.randn(shape) * scale


def positive(*shape):
    return lambda: torch.rand(shape) * 4 + 0.1


def whole(low, high, *shape):
    return lambda: torch.randint(low, high, shape)


def coarse(*shape):
    """Floats with ties and zeros."""
    return lambda: torch.randint(-2, 3, shape).float()


def bools(*shape):
    return lambda: torch.rand(shape) < 0.5


def distinct(high, count):
    return lambda: torch.randperm(high)[:count]


def special(*shape):
    values = torch.tensor([-INF, -1.5, 0, 0.5, 2, INF, math.nan])
    return lambda: values[torch.randint(len(values), shape)]


def fixed(*shape):
    """A constant, which torch.randn inside a model would not be."""
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def frozen(module):
    return module.eval().requires_grad_(False)


def spectrum(x):
    return torch.complex(x, x.flip(0) * 0.5)


def on_complex(function):
    def run(x, *others):
        result = function(spectrum(x), *others)
        results = result if isinstance(result, list | tuple) else [result]
        return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]

    return run


X, ROWS, IMAGE = signed(3, 5, 7), signed(5, 37), signed(2, 4, 7, 9)
