"""1-D convolutions of 9 and 11 taps, which run in Winograd's form."""

import pytest
import torch
from arm_runs import needs_arm, on_arm
from torch import nn, randn

import patcher
from patcher.net.layers import read_layers
from patcher.precision.winograd import may_use_winograd


def folded(stem):
    return sum(map(may_use_winograd, read_layers(stem.with_suffix(".ncnn.param"))))


def voice():
    return nn.Sequential(
        nn.Conv1d(128, 132, 11, padding=15, dilation=3),
        nn.LeakyReLU(0.1),
        nn.Conv1d(132, 129, 9, padding=4, bias=False),
        nn.ReLU(),
        nn.Conv1d(129, 128, 9, padding=30, dilation=2),
        nn.Conv1d(128, 128, 11),
    ).eval()


@pytest.mark.parametrize("batch", [1, 2])
def test_they_are_right_for_every_length(batch, tmp_path):
    model, examples = voice(), [randn(batch, 128, n) for n in (400, 433)]
    patcher.export(model, tmp_path / "m.pt", examples[0], inputs2=examples[1], fp16=False)
    assert folded(tmp_path / "m") == 4
    assert (tmp_path / "m.ncnn.bin").stat().st_size < 1.001 * sum(
        x.nbytes for x in model.parameters()
    )
    loaded = patcher.load(tmp_path / "m")
    for length in (*range(1, 27), 1001):
        (got,) = loaded(x := randn(batch, 128, length)).values()
        torch.testing.assert_close(torch.tensor(got), model(x), rtol=0, atol=2e-5)


@needs_arm
def test_they_are_right_on_arm(tmp_path):
    model = voice()
    patcher.export(model, tmp_path / "m.pt", randn(1, 128, 400), inputs2=randn(1, 128, 433))
    assert folded(tmp_path / "m") == 4
    for x in (randn(1, 128, length) for length in (3, 50)):
        wanted, (got,) = model(x), on_arm(tmp_path / "m", x)
        assert (wanted - torch.tensor(got)).abs().max() < 0.02 * wanted.abs().max()


@pytest.mark.parametrize(
    ("layer", "length"),
    [
        (nn.Conv1d(128, 128, 11), 40),
        (nn.Conv1d(128, 128, 11, dilation=5), 400),
        (nn.Conv1d(128, 64, 11), 400),
        (nn.Conv1d(128, 128, 11, stride=2), 400),
    ],
)
def test_short_narrow_and_strided_ones_stay_as_they_are(layer, length, converts):
    assert converts(layer, randn(1, 128, length)).layers.count("Crop") == 0


def test_every_part_of_one_is_traced_to_its_module(tmp_path):
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(128, 128, 11, dilation=2), nn.Tanh()).eval()
    report = patcher.export(model, tmp_path / "m.pt", randn(1, 128, 300), profile=True).report
    assert [x.module for x in report.profile if x.kind in ("Convolution", "Concat")] == ["1"] * 3
