"""Models that amplify rounding."""

import torch
from torch import nn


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


def test_a_model_that_nothing_can_match_is_named_as_the_cause(refused):
    first, *_ = refused(SmallDifference(5000), torch.randn(1, 32, 26, 26))
    assert "the model amplifies rounding" in first.why
    assert "report" not in first.next
