"""1-D convolutions, which run as 2-D ones."""

import pytest
import torch
from arm_runs import needs_arm, on_arm
from torch import nn, randn

import patcher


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


@needs_arm
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_they_take_int8_only_with_calibration(is_calibrated, tmp_path):
    model = nn.Sequential(nn.Conv1d(24, 32, 5), nn.ReLU(), nn.Conv1d(32, 24, 3), nn.Linear(34, 64))
    samples = [randn(1, 24, 40) for _ in range(16)] if is_calibrated else None
    options = {"quantize": "int8", "calibration": samples}
    report = patcher.export(model.eval(), tmp_path / "m.pt", randn(1, 24, 40), **options).report
    assert report.quantization.layers == (3 if is_calibrated else 1)
    wanted = model(x := randn(1, 24, 40))
    for (got,) in (patcher.load(tmp_path / "m")(x).values(), on_arm(tmp_path / "m", x)):
        assert (wanted - torch.tensor(got)).norm() < 0.05 * wanted.norm()


def test_a_norm_over_a_dynamic_time_is_one_layer(converts):
    def norm(x):
        x = x - x.mean(-1, keepdim=True)
        return x / torch.sqrt(x.square().mean(-1, keepdim=True) + 1e-5)

    converted = converts(norm, randn(1, 6, 9), inputs2=randn(1, 6, 14))
    assert "GroupNorm" in converted.layers
    assert "Reduction" not in converted.layers
    converted.assert_matches(randn(1, 6, 3000) + 5)
