"""Each cause of a wrong result on ARM, run in aarch64 ncnn with its default options."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from arm_runs import EMULATOR_CACHE, is_right, needs_arm, on_arm, without_masks
from torch import nn

import patcher
from patcher.toolchain.systems import IS_ARM


def ids_into_two_tables():
    first, second = nn.Embedding(30_000, 8), nn.Embedding(30_000, 8)
    return lambda ids: [first(ids) + second(ids)], lambda: [torch.randint(30_000, (1, 24))]


def whole_numbers():
    def model(i):
        return i // 80, i % 80, (i % 2).cumsum(-1)

    return model, lambda: [torch.randint(24_000, (1, 5000))]


def lookup_after_an_fp16_layer():
    """Also a grid of one row, and a border from an fp16 layer to a kept one."""
    linear = nn.Linear(8, 8)

    def model(x, i):
        return linear(x).index_select(1, i), linear(x)[0, :, 0].gather(0, i)

    return model, lambda: [torch.randn(1, 5000, 8), torch.randint(5000, (32,))]


def rotary_positions():
    rates = 10_000 ** -(torch.arange(8) / 8)

    def model(x, start):
        return [x * ((start + torch.arange(16))[:, None] * rates).sin()]

    return model, lambda: [torch.randn(16, 8), torch.randint(3000, 4000, (1,))]


def overflow():
    first, second = nn.Linear(8, 8), nn.LayerNorm(8)
    return lambda x: [second(first(x).square())], lambda: [torch.randn(4, 8) * 900]


def cancellation():
    linear = nn.Linear(64, 8)
    return lambda x: [(linear(x) + 900).relu() - 900], lambda: [torch.randn(4, 64)]


@needs_arm
@pytest.mark.parametrize(
    "cause",
    [
        ids_into_two_tables,
        whole_numbers,
        lookup_after_an_fp16_layer,
        rotary_positions,
        overflow,
        cancellation,
    ],
)
def test_what_fp16_would_spoil_is_right_by_default(cause, converts):
    model, draw = cause()
    converted, fresh = converts(model, *draw(), fp16=True), draw()
    assert is_right(on_arm(converted.stem, *fresh), model(*fresh))
    assert not is_right(on_arm(without_masks(converted).stem, *fresh), model(*fresh))


@needs_arm
def test_large_attention_scores_are_foreseen(converts):
    def model(q, k, v):
        return [nn.functional.scaled_dot_product_attention(q + 6, k + 6, v, enable_gqa=True)]

    def draw():
        return [torch.randint(-8, 8, (1, heads, 24, 64)) / 64 for heads in (4, 2, 2)]

    converted, fresh = converts(model, *draw(), fp16=True), draw()
    assert is_right(on_arm(converted.stem, *fresh), model(*fresh))
    assert not is_right(on_arm(without_masks(converted).stem, *fresh), model(*fresh))


@needs_arm
def test_a_row_that_a_vast_mask_hides_whole_stays_finite(converts):
    def model(x, mask):
        hidden = (1 - mask[:, None].float()) * torch.finfo(torch.float32).min
        scores = x @ x.mT / 4
        filled = scores.masked_fill(mask[:, None] == 0, -1e9).softmax(-1)
        return (scores + hidden).softmax(-1) @ x, filled

    x, mask = torch.randn(2, 12, 16), (torch.arange(12) < torch.tensor([[7], [9]])).long()
    converted = converts(model, x, mask, fp16=True)
    assert converted.result.report.precision.fp16_share == 1
    mask[1] = 0
    attended, filled = on_arm(converted.stem, x, mask)
    assert np.isfinite(attended).all()
    assert is_right([attended[0], filled], [model(x, mask)[0][0], model(x, mask)[1]])
    torch.testing.assert_close(converted.ncnn(x, mask), list(model(x, mask)), atol=1e-4, rtol=0)


def test_every_grid_has_its_coordinates_first(converts):
    index, grid = torch.randperm(40), torch.rand(1, 1, 2, 3, 3)

    def model(x, i):
        cube, shared = x.reshape(1, 1, 2, 4, 5), x[:18].reshape(grid.shape).tanh()
        pairs = (cube, grid), (cube, shared), (cube.exp(), shared)
        volumes = (nn.functional.grid_sample(*pair, align_corners=False) for pair in pairs)
        return x[index], x[i], x.exp()[i], *volumes

    converted = converts(model, torch.randn(40), torch.randint(40, (7,)))
    lines = Path(f"{converted.stem}.ncnn.param").read_text().splitlines()
    assert [" 3=1" in line for line in lines if line.startswith("GridSample")] == [True] * 6


def classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers), torch.randn(1, 3, 16, 16)


@pytest.mark.skipif(IS_ARM, reason="there it always runs")
def test_without_an_emulator_the_error_is_only_predicted(cli):
    done = cli("convert", f"{__name__}:classifier", "--target", "ncnn-arm")
    assert "pnnx-patcher setup-arm" in done.stdout
    assert "nothing ran on a device" in done.stdout
    assert "31=" not in Path("classifier.ncnn.param").read_text()
    precision = patcher.load("classifier", precision="default").manifest.verification["precision"]
    assert (precision["fp16_share"], precision["in_fp32"]) == (1, [])
    assert 0 < precision["predicted_error"] < 0.02
    with pytest.raises(patcher.UsageError, match="fp32"):
        patcher.load("classifier", precision="fp16")


@pytest.mark.slow
@needs_arm
def test_the_target_runs_mends_and_verifies(cli, monkeypatch):
    monkeypatch.setenv("PNNX_PATCHER_CACHE", EMULATOR_CACHE)
    words = f"{__name__}:classifier", "--target", "ncnn-arm", "--json"

    def convert(*options):
        return json.loads(cli("convert", *words, "fp16=0", *options).stdout)

    assert convert()["targets"][0]["method"].startswith("run on")
    Path("classifier.ncnn.param").rename("plain.param")
    Path("classifier.ncnn.bin").rename("plain.bin")
    done = cli("verify", *words, "--ncnn", "plain.param", "--tolerance", 1e-5, status=1)
    assert "ARM" in json.loads(done.stdout)["findings"][0]["message"]
    kept = convert("--tolerance", 1e-5)["precision"]["in_fp32"]
    assert kept
    assert all("ARM" in layer["reason"] for layer in kept)


def test_a_trace_that_fp16_would_spoil_is_refused():
    def model(x):
        return (x + 900).relu() - 900

    with pytest.raises(patcher.ExportError, match=r"(?s)error\[fp16\].*use `patcher.export`"):
        patcher.trace(model, torch.randn(16))
    assert patcher.trace(model, torch.randn(16), check_trace=False).report.ok
