"""1-D convolutions of 9 and 11 taps, which run in Winograd's form where they stay in fp32."""

import pytest
import torch
from arm_runs import needs_arm, on_arm
from torch import nn

import patcher
from patcher.net.layers import read_layers
from patcher.precision.winograd import may_use_winograd


def loud(batch, length):
    """Past the range of fp16."""
    return torch.randn(batch, 128, length) * 1e6


def folded(stem):
    return sum(map(may_use_winograd, read_layers(stem.with_suffix(".ncnn.param"))))


def assert_close(got, wanted, share):
    torch.testing.assert_close(torch.tensor(got), wanted, rtol=0, atol=share * wanted.abs().max())


def voice():
    return (
        nn.Sequential(
            nn.Conv1d(128, 132, 11, padding=15, dilation=3),
            nn.LeakyReLU(0.1),
            nn.Conv1d(132, 129, 9, padding=4, bias=False),
            nn.ReLU(),
            nn.Conv1d(129, 128, 9, padding=30, dilation=2),
            nn.Conv1d(128, 128, 11),
        )
        .requires_grad_(False)
        .eval()
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_they_are_right_for_every_length(batch, tmp_path):
    model = voice()
    for bias in (x.bias for x in model if getattr(x, "bias", None) is not None):
        bias *= 1e6
    patcher.export(model, tmp_path / "m.pt", loud(batch, 400), loud(batch, 433), fp16=False)
    assert folded(tmp_path / "m") == 4
    weights = sum(x.nbytes for x in model.parameters())
    assert (tmp_path / "m.ncnn.bin").stat().st_size < 1.001 * weights
    loaded = patcher.load(tmp_path / "m")
    for x in (loud(batch, length) for length in (*range(1, 27), 1001)):
        assert_close(*loaded(x).values(), model(x), 1e-4)


@needs_arm
def test_they_are_right_on_arm(tmp_path):
    patcher.export(model := voice(), tmp_path / "m.pt", loud(1, 400), loud(1, 433))
    assert folded(tmp_path / "m") == 4
    for x in (loud(1, length) for length in (3, 50)):
        assert_close(*on_arm(tmp_path / "m", x), model(x), 0.002)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Conv1d(128, 128, 11), loud(1, 400) / 1e6),
        (nn.Conv1d(128, 128, 11), loud(1, 40)),
        (nn.Conv1d(128, 128, 11, dilation=5), loud(1, 400)),
        (nn.Conv1d(128, 64, 11), loud(1, 400)),
        (nn.Conv1d(128, 128, 11, stride=2), loud(1, 400)),
    ],
    ids=["in fp16", "short", "short for its dilation", "narrow", "strided"],
)
def test_others_stay_as_they_are(layer, x, converts):
    assert converts(layer, x).layers.count("Convolution") == 1


def test_a_network_in_a_pipeline_takes_the_form(tmp_path):
    conv = nn.Conv1d(128, 128, 11, padding=5).requires_grad_(False)

    def twice(x):
        return conv(conv(x).relu())

    patcher.export(twice, tmp_path / "m.pt", loud(1, 300), task="pipeline")
    assert sum(sum(map(may_use_winograd, read_layers(x))) for x in tmp_path.glob("*.param")) == 1
    x = loud(1, 300)
    assert_close(*patcher.load(tmp_path / "m")(x).values(), twice(x), 0.002)


def test_every_part_of_one_is_traced_to_its_module(tmp_path):
    model = nn.Sequential(nn.ReLU(), nn.Conv1d(128, 128, 11, dilation=2), nn.Hardswish()).eval()
    report = patcher.export(model, tmp_path / "m.pt", loud(1, 300), profile=True).report
    assert [x.module for x in report.profile if x.kind in ("Convolution", "Concat")] == ["1"] * 3
