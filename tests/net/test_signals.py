"""1-D convolutions, which run as 2-D ones."""

import pytest
import torch
from torch import nn, randn


@pytest.mark.parametrize("batch", [1, 3])
def test_every_kind_of_1d_convolution_takes_the_tuned_kernel(batch, converts):
    model = nn.Sequential(
        nn.Conv1d(32, 40, 5, padding=6, dilation=3),
        nn.ReLU(),
        nn.Conv1d(40, 40, 4, 2, padding=3, groups=40),
        nn.ConvTranspose1d(40, 24, 6, 3, padding=2, output_padding=1),
        nn.ConvTranspose1d(24, 24, 3, 2, padding=1, output_padding=1, groups=24),
        nn.Conv1d(24, 12, 3, groups=3, bias=False),
        nn.ConvTranspose1d(12, 1, 4, 4),
    )
    converted = converts(model, randn(batch, 32, 9), inputs2=randn(batch, 32, 14))
    assert not [kind for kind in converted.layers if kind.endswith("1D")]
    converted.assert_matches(randn(batch, 32, 101))


def test_a_norm_over_a_dynamic_time_is_one_layer(converts):
    def norm(x):
        x = x - x.mean(-1, keepdim=True)
        return x / torch.sqrt(x.square().mean(-1, keepdim=True) + 1e-5)

    converted = converts(norm, randn(1, 6, 9), inputs2=randn(1, 6, 14))
    assert "GroupNorm" in converted.layers
    assert "Reduction" not in converted.layers
    converted.assert_matches(randn(1, 6, 3000) + 5)
