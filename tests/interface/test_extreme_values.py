"""Inputs far from the example: the files match the model, or the loader says why they would not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher


def assert_right(converted, *inputs, tolerance=1e-3):
    got = converted.ncnn(*inputs)[0]
    torch.testing.assert_close(
        got, converted.model(*inputs).detach(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def by_hand(x):
    mean, variance = x.mean((2, 3), keepdim=True), x.var((2, 3), keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


NORMS = {
    "instance": lambda: nn.InstanceNorm2d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "layer": lambda: nn.LayerNorm([4, 200, 300]),
    "after a convolution": lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.InstanceNorm2d(4)),
    "by hand": lambda: by_hand,
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_of_a_blank_page_is_zero(kind, converts):
    converted = converts(NORMS[kind](), torch.rand(1, 4, 200, 300) * 255)
    assert converted.ncnn(torch.full((1, 4, 200, 300), 251.3))[0].abs().max() < 0.02


def test_a_norm_of_learned_features_stays_one_layer(converts):
    conv, linear, by_group = nn.Conv2d(3, 8, 1), nn.Linear(8, 8), nn.GroupNorm(2, 8)

    def model(x):
        tokens = by_group(conv(x)).flatten(2).mT
        return F.layer_norm(tokens + linear(F.layer_norm(tokens, [8])).relu(), [8])

    layers = converts(model, torch.randn(1, 3, 4, 4)).layers
    assert (layers.count("GroupNorm"), layers.count("LayerNorm"), "Crop" in layers) == (1, 2, False)


@pytest.mark.parametrize("as_float", [False, True])
def test_attention_over_nothing_but_padding_is_zero(as_float, converts):
    def attend(x, keep):
        mask = keep[:, None, None].bool()
        hidden = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
        return F.scaled_dot_product_attention(x, x, x, hidden if as_float else mask)

    x = torch.randn(1, 2, 6, 8) + 1
    converted = converts(attend, x, torch.tensor([[1, 1, 1, 1, 0, 0]]), fp16=True)
    assert not converted.ncnn(x, torch.zeros(1, 6).long())[0].any()


POLES = {
    "quotient": lambda x: (x + 2) / x,
    "gate": lambda x: torch.sigmoid(1.5 / x.relu()),
    "reciprocal": torch.reciprocal,
    "twice": lambda x: 1 / (1 + 1 / x),
    "negative power": lambda x: x**-2,
    "rsqrt": torch.rsqrt,
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "log1p": lambda x: (x - 1).log1p(),
    "logit": lambda x: (x / 2).logit(),
}


@pytest.mark.parametrize("kind", POLES)
def test_a_pole_is_infinite(kind, converts):
    x = torch.rand(37) + 0.5
    assert_right(converts(POLES[kind], x), x * (torch.arange(37) % 3 > 0))


def test_a_divisor_that_cannot_be_zero_costs_nothing(converts):
    def model(x):
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(), (x.abs() + 1e-3).log()

    assert converts(model, torch.randn(3, 8)).patches == set()


def test_mish_of_a_vast_negative_value_is_zero(converts):
    converted = converts(lambda x, keep: F.mish(x + (keep - 1) * 1e9), *torch.ones(2, 31))
    assert_right(converted, torch.randn(31), (torch.arange(31) % 2).float())


def test_narrow_integers_wrap(converts):
    small = torch.randint(10, (2, 40), dtype=torch.uint8)
    assert_right(converts(lambda a, b: (a * b + a).float(), *small), *(small * 25))


def test_a_nan_from_the_graph_stays_hidden_behind_a_layer(converts):
    linear = nn.Linear(4, 4)

    def model(x):
        return torch.where(x.amin(-1, keepdim=True) >= 0, linear(x.sqrt()), 7.0)

    x = torch.rand(9, 4)
    assert_right(converts(model, x), x - 0.2)


def test_weights_that_cancel_stay_in_fp32(converts):
    edges = nn.Conv1d(1, 2, 3, bias=False)
    edges.weight.data = torch.tensor([[[0.3, -0.7, 0.4]], [[-0.1, -0.2, 0.3]]])
    converted = converts(edges, torch.randn(1, 1, 20), fp16=True)
    assert_right(converted, torch.randn(1, 1, 20) + 2000)


@pytest.mark.parametrize("value", [1e6, np.inf, np.nan])
def test_a_value_far_beyond_the_example_is_refused(value, converts):
    converted = converts(nn.Linear(4, 3), torch.rand(2, 4), fp16=True)
    assert_right(converted, torch.full((2, 4), 255.0), tolerance=0.2)
    with pytest.raises(patcher.UsageError, match="proved only for finite values up to 1e"):
        converted.loaded(torch.tensor([[0, 1, value, 2]] * 2))


def test_an_input_that_the_model_cleans_may_hold_nan(converts):
    linear = nn.Linear(4, 3)
    converted = converts(lambda x: linear(x.nan_to_num()), torch.rand(2, 4))
    assert_right(converted, torch.tensor([[0, 1, torch.nan, 2]] * 2))


def test_a_float64_input_that_would_lose_its_digits_is_refused(converts):
    times = torch.arange(8, dtype=torch.float64) * 7
    converted = converts(lambda t: (t - t[0]).float(), times + torch.rand(8))
    assert_right(converted, times + 100)
    with pytest.raises(patcher.UsageError, match=r"holds 1\.8e\+09"):
        converted.loaded(times + 1.8e9)


def test_a_value_outside_a_rules_domain_is_refused(converts):
    converted = converts(torch.lgamma, torch.rand(9) + 1)
    with pytest.raises(patcher.UsageError, match="meets no pole"):
        converted.loaded(-torch.arange(9.0))


@pytest.mark.parametrize(
    "spread", [torch.std, torch.var, lambda x: x.var(0, correction=0), lambda x: x.std(False)]
)
def test_the_spread_of_a_selection(spread, tmp_path):
    patcher.export(lambda x: spread(x[x > 0]), tmp_path / "m.pt", torch.randn(1, 64), fp16=False)
    x = torch.randn(1, 64) + 1
    np.testing.assert_allclose(patcher.load(tmp_path / "m")(x)["output"], spread(x[x > 0]), 1e-4)
