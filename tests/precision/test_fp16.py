"""What fp16 cannot hold is named, kept in fp32, and proved on Vulkan."""

import json
from pathlib import Path

import judge
import models
import numpy as np
import pytest
import torch
from arm_runs import without_masks
from device_runs import run_on
from torch import nn

import patcher

pytestmark = pytest.mark.slow

CASES = {case.name: case for case in models.CASES}


def messages(findings, code="fp16"):
    return {finding.origin.module: finding.message for finding in findings if finding.code == code}


def masked_kinds(converted):
    lines = Path(f"{converted.stem}.ncnn.param").read_text().splitlines()[2:]
    return [line.split()[0] for line in lines if "31=23" in line]


@pytest.mark.parametrize("cause", ["large", "tiny", "batch norm"])
def test_a_weight_that_fp16_cannot_hold_is_kept_in_fp32(cause, converts):
    model = nn.Sequential(nn.Conv1d(64, 64, 1), nn.Conv1d(64, 2, 1, bias=False), nn.BatchNorm1d(2))
    with torch.no_grad():
        model[1].weight *= {"large": 1e6, "tiny": 1e-7, "batch norm": 1e3}[cause]
        model[2].weight *= 1e4 if cause == "batch norm" else 1
    model, x = model[: 3 if cause == "batch norm" else 2].eval(), torch.randn(1, 64, 5)
    converted = converts(model, x, fp16=True)
    assert "kept in fp32" in messages(converted.result.report.findings)["1"]
    assert converted.result.report.errors[0].error < 2e-3
    assert Path(f"{converted.stem}.ncnn.bin").stat().st_size < 64 * 64 * 3
    assert cause == "batch norm" or "a weight" in messages(patcher.check(model, x))["1"]


def test_fp16_weights_are_given_up_only_if_they_change_the_result(converts):
    """Taking the offset away again leaves the error that it caused in the weights."""
    linear = nn.Linear(512, 8, bias=False)

    def converted(offset, x):
        nn.init.uniform_(linear.weight, offset - 0.01, offset + 0.01)
        result = converts(lambda x: linear(x) - x.sum() * offset, x, fp16=True)
        return result.loaded.manifest.fp16, Path(f"{result.stem}.ncnn.bin").stat().st_size // 4096

    assert converted(0.002, torch.randn(1, 512)) == (True, 2)
    assert converted(4, torch.randn(1, 512)) == (False, 4)


def overflowing():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3)), nn.Tanh(), nn.Conv2d(4, 4, 1))
    with torch.no_grad():
        model[1].weight *= 3e5
        model[2].weight *= 1e-3
    model.insert(3, nn.GroupNorm(1, 4))
    return model.eval(), torch.randn(1, 4, 12, 12)


def test_risks_are_named_with_no_gpu():
    named = messages(patcher.check(*overflowing(), target="paddle-lite-opencl"))
    assert "an activation reaches" in named["1"]
    linear = nn.Linear(64, 1)
    nn.init.constant_(linear.weight, 100)
    x = torch.tensor([[50.0] * 32 + [-50.0] * 32]) + torch.rand(64)
    assert "an accumulation" in messages(patcher.check(linear, x, target="paddle-lite-opencl"))[""]


def test_a_model_that_gives_inf_on_vulkan_is_named_mended_and_then_matches(vulkan, converts, cli):
    model, x = overflowing()
    unmended, expected = converts(model, x, fp16=True), model(x).detach().numpy()
    without_masks(unmended)
    assert not np.allclose(run_on(vulkan[1], unmended.stem, x)[0], expected, atol=0.1)
    words = "--ncnn", f"{unmended.stem}.ncnn.param", "--target", "ncnn-vulkan", "--repeat", 0
    text = cli("verify", f"{__name__}:overflowing", *words, status=1).stdout
    assert "on Vulkan with fp16 storage" in text
    assert "inf after it" in text

    mended = converts(model, x, fp16=True, target="ncnn-vulkan")
    assert "kept in fp32" in messages(mended.result.report.findings)["1"]
    assert "run on" in mended.result.report.targets[0].method
    assert [layer.module[0] for layer in mended.result.report.precision.in_fp32] == ["1", "2"]
    assert masked_kinds(mended) == ["Convolution", "Convolution"]
    for mode in vulkan:
        np.testing.assert_allclose(run_on(mode, mended.stem, x)[0], expected, atol=0.02)


@pytest.mark.parametrize("name", ["bert", "mambapy_pscan"])
def test_models_match_on_vulkan_with_fp16_storage(name, vulkan, converts):
    model, inputs = CASES[name].model(), CASES[name].inputs()
    converted = converts(model, *CASES[name].inputs(), fp16=True, target="ncnn-vulkan")
    lines = Path(f"{converted.stem}.ncnn.param").read_text().splitlines()[2:]
    assert sum("31=" in line for line in lines) < len(lines) / 4
    assert converted.result.report.precision.fp16_share == 1
    expected = judge.reference(model.eval(), inputs)[0]
    actual = run_on(vulkan[1], converted.stem, *inputs)[0]
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


def test_the_constants_of_rules_are_safe_in_fp16(vulkan, converts):
    def model(x, mask):
        hidden = torch.where(mask, x.relu(), -torch.inf)
        heads = x[None, None]
        attended = nn.functional.scaled_dot_product_attention(
            heads, heads, heads, mask[:, :5] | (torch.arange(5) == 0)
        )
        return hidden.isinf(), hidden.isfinite(), hidden.clamp(min=-1), attended

    inputs = torch.randn(5, 8), torch.rand(5, 8) < 0.5
    converted = converts(model, *inputs)
    for mode in vulkan:
        for actual, expected in zip(
            run_on(mode, converted.stem, *inputs), model(*inputs), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=0.02)


def test_lookups_stay_exact_on_vulkan(vulkan, converts):
    table = torch.randn(5000, 4)
    ids = torch.randint(4999, (1, 9))
    assert "kept in fp32" in str(
        converts(lambda i: table[i + 1], ids, target="ncnn-vulkan").result.report
    )


def test_without_a_device_it_says_that_nothing_ran(cli, monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, "missing.json")
    words = f"{__name__}:overflowing", "--target", "ncnn-vulkan", "--repeat", 0, "--json"
    result = json.loads(cli("convert", *words).stdout)
    assert result["targets"][0]["method"] == "not run"
    assert {"not-run", "fp16"} == {finding["code"] for finding in result["findings"]}
