"""The error that each approximation states, measured in ncnn against float64."""

from functools import partial

import pytest
import torch
from torch import special

from patcher.lowering.rules.special_functions import ERROR


def spread(low, high):
    return torch.linspace(low, high, 4001)


def magnitudes(low, high):
    return torch.logspace(low, high, 4001)


def both_signs(x):
    return torch.cat([-x, x])


OFF_THE_POLES = torch.cat([magnitudes(-3, 6), (spread(0.02, 0.98) - torch.arange(4001) % 30 - 1)])
RELATIVE, MIXED = 0, 1  # the least magnitude that an error is divided by

FUNCTIONS = {
    "erfc": (special.erfc, spread(-9, 9), RELATIVE),
    "erfcx": (special.erfcx, torch.cat([spread(-9, 9), magnitudes(1, 20)]), RELATIVE),
    "log_ndtr": (special.log_ndtr, torch.cat([spread(-9, 9), -magnitudes(1, 10)]), MIXED),
    "erfinv": (
        special.erfinv,
        both_signs(torch.cat([magnitudes(-9, -0.01), 1 - magnitudes(-7, -1)])),
        RELATIVE,
    ),
    "ndtri": (special.ndtri, torch.cat([magnitudes(-37, -0.01), 1 - magnitudes(-7, -1)]), MIXED),
    "i0e": (special.i0e, both_signs(magnitudes(-6, 9)), RELATIVE),
    "i1e": (special.i1e, both_signs(magnitudes(-6, 9)), RELATIVE),
    "i0": (special.i0, spread(-88, 88), RELATIVE),
    "i1": (special.i1, spread(-87.9, 88), RELATIVE),
    "spherical_bessel_j0": (special.spherical_bessel_j0, spread(-99, 99), MIXED),
    "lgamma": (torch.lgamma, OFF_THE_POLES, MIXED),
    "digamma": (special.digamma, OFF_THE_POLES, MIXED),
    "polygamma": (partial(special.polygamma, 3), OFF_THE_POLES, MIXED),
    "zeta": (partial(special.zeta, 2.5), magnitudes(-3, 6), RELATIVE),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_stated_error(name, converts):
    function, points, floor = FUNCTIONS[name]
    # The example is tame, since the scale of a whole range would hide any error in the export.
    converted = converts(function, torch.rand_like(points) * 0.8 + 0.1)
    assert name in converted.patches
    exact = function(points.double())
    error = (converted.ncnn(points)[0] - exact).abs() / exact.abs().clamp(min=floor)
    assert error.max() < ERROR, f"at {points[error.argmax()]}"


def test_inverses_at_and_beyond_their_ends(converts):
    points = torch.tensor([-2, -1, 0, 0.3, 1, 2]).repeat(7)
    converts(lambda x: (x.erfinv(), special.ndtri(x)), points)
