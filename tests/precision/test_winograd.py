"""Models that amplify rounding."""

import numpy as np
import pytest
import torch
from arm_runs import is_right, needs_arm, on_arm, without_masks
from torch import nn

from patcher.net.layers import read_layers
from patcher.precision.simulation import rounding_gain


class SmallDifference(nn.Module):
    """The same convolution twice, once by im2col, so that what differs is mostly rounding."""

    def __init__(self, gain):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(32, 32, 3), gain

    def forward(self, x):
        other = self.conv.weight.flatten(1) @ nn.functional.unfold(x, 3) + self.conv.bias[:, None]
        return (self.conv(x).flatten(2) - other) * self.gain + other


def test_winograd_is_given_up_only_where_it_must_be(converts):
    for gain, is_given_up in (1, False), (600, True):
        findings = converts(
            SmallDifference(gain), torch.randn(1, 32, 26, 26)
        ).result.report.findings
        assert any(finding.code == "winograd" for finding in findings) == is_given_up


@needs_arm
@pytest.mark.parametrize(
    "channels", [(3, 64), (32, 32), (128, 128), (128, 3), (32, 256), (256, 256)]
)
def test_the_predicted_error_of_its_form_is_that_on_arm(channels, converts):
    conv, x = nn.Conv2d(*channels, 3).half().float(), torch.randn(1, channels[0], 26, 26)
    stem = without_masks(converts(conv, x := x.half().float())).stem
    (layer,) = (x for x in read_layers(stem.with_suffix(".ncnn.param")) if x.kind == "Convolution")
    wanted, (got,) = conv(x).detach(), on_arm(stem, x)
    gain = np.linalg.norm(got - wanted.numpy()) / (wanted.half() - wanted).norm().item()
    assert rounding_gain(layer) == pytest.approx(gain, rel=0.2)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@needs_arm
def test_a_residual_block_of_128_channels_is_within_the_tolerance_on_arm(converts):
    blocks = (Residual(nn.LeakyReLU(0.1), nn.Conv2d(128, 128, 3, padding=1)) for _ in range(2))
    model, x = nn.Sequential(*blocks), torch.randn(1, 128, 24, 24)
    stem = converts(model, x, fp16=True).stem
    other = torch.randn_like(x)
    assert is_right(on_arm(stem, other), [model(other)])


def test_a_model_that_nothing_can_match_is_named_as_the_cause(refused):
    first, *_ = refused(SmallDifference(5000), torch.randn(1, 32, 26, 26))
    assert "the model amplifies rounding" in first.why
    assert "report" not in first.next
