"""The layers that stay in fp32 are those whose rounding reaches the outputs."""

import pytest
from torch import nn, randn

from patcher.report import progress


@pytest.mark.parametrize("place", [1, 6])
def test_one_pass_finds_the_layer_whose_rounding_is_magnified(place, converts, monkeypatch):
    blocks = [nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96), nn.Tanh()) for _ in range(8)]
    blocks[place][0].bias.data += 12  # which the norm takes away, leaving its rounding
    monkeypatch.setattr(progress, "watchers", [(steps := []).append])
    precision = converts(
        nn.Sequential(*blocks), randn(1, 20, 96), fp16=True
    ).result.report.precision
    products = [x.module for x in precision.in_fp32 if x.kind in ("Gemm", "InnerProduct")]
    assert products == [f"{place}.0 (Linear)"]
    assert sum(step.startswith("Finding the layers") for step in steps) <= 2
