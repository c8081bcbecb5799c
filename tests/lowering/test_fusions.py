"""ncnn's fused layers are reached, and what stock pnnx converts comes out no worse."""

import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from rule_cases import fixed
from torch import nn

import patcher

pytestmark = pytest.mark.slow

ATTENTION = {"SDPA", "MultiHeadAttention"}


def by_hand(q, k, mask):
    return ((q @ k.mT) / 3 + mask).softmax(-1) @ k


def with_masked_fill(q, k, mask):
    return (q @ k.mT * 0.5).masked_fill(mask > 1.5, -math.inf).softmax(-1) @ k


def with_einsum(q, k, mask):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) + mask).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, k)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("attend", [by_hand, with_masked_fill, with_einsum])
def test_hand_written_attention(attend, batch, converts):
    inputs = torch.randn(batch, 3, 5, 4), torch.randn(batch, 3, 7, 4), torch.randn(batch, 1, 1, 7)
    layers = converts(attend, *inputs).layers
    assert ATTENTION.intersection(layers)
    assert "Softmax" not in layers


@pytest.mark.parametrize(
    ("start", "least", "is_masked"), [(0, 0, False), (2, 2, False), (0, 1, True), (-1, 0, True)]
)
def test_a_dynamic_mask_is_dropped_only_if_it_hides_nothing(start, least, is_masked, converts):
    def attend(x):
        places = torch.arange(x.shape[2]) + start
        return nn.functional.scaled_dot_product_attention(x, x, x, (places >= least)[None])

    converted = converts(attend, torch.randn(1, 2, 5, 4), inputs2=torch.randn(1, 2, 9, 4))
    converted.assert_matches(torch.randn(1, 2, 12, 4))
    assert ("CumulativeSum" in converted.layers) == is_masked


def test_multihead_attention_module(converts):
    attention = nn.MultiheadAttention(8, 2).eval().requires_grad_(False)
    layers = converts(lambda x: attention(x, x, x)[0], torch.randn(5, 1, 8)).layers
    assert ATTENTION.intersection(layers)


def rms_norm(x):
    return fixed(9) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def layer_norm(x):
    spread = (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()
    return (x - x.mean(-1, keepdim=True)) / spread * fixed(9) + fixed(1, 9)


@pytest.mark.parametrize(("norm", "layer"), [(rms_norm, "RMSNorm"), (layer_norm, "LayerNorm")])
def test_hand_written_norms(norm, layer, converts):
    linear = nn.Linear(9, 9)
    layers = converts(lambda x: norm(linear(x)), torch.randn(1, 5, 9)).layers
    assert layers == ["Input", "Gemm", layer]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_modules(kind, converts):
    layers = converts(getattr(nn, kind)(4, 6, 2, batch_first=True), torch.randn(1, 30, 4)).layers
    assert Counter(layers)[kind] == 2
    assert len(layers) < 15


def test_a_mask_is_built_once_for_all_blocks(converts):
    def model(x, mask):
        for _ in range(4):
            x = x.masked_fill(mask[..., None] == 0, 0) @ fixed(6, 6)
        return x

    layers = converts(model, torch.randn(1, 5, 6) / 9, torch.tensor([[1, 1, 1, 0, 0]])).layers
    assert Counter(layers)["UnaryOp"] <= 4


PLAIN_MODELS = {
    "convolutions": lambda: nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.Upsample(scale_factor=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.Softmax(-1)),
    ),
    "perceptron": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(192, 9), nn.GELU(), nn.Linear(9, 2)
    ),
}


@pytest.mark.parametrize("name", PLAIN_MODELS)
def test_no_harm(name, converts, stock):
    model, x = PLAIN_MODELS[name](), torch.randn(1, 3, 8, 8)
    ours, theirs = converts(model, x), stock(model, x)
    stock_layers = Path(f"{theirs}.ncnn.param").read_text().splitlines()[2:]
    assert not ours.patches
    assert len(ours.layers) <= len(stock_layers)
    assert Path(f"{ours.stem}.ncnn.bin").read_bytes() == Path(f"{theirs}.ncnn.bin").read_bytes()


@pytest.mark.parametrize("state", [0, 1])
def test_a_final_state_alone(state, converts):
    lstm = nn.LSTM(4, 6, bidirectional=True).requires_grad_(False)
    assert "LSTM" in converts(lambda x: lstm(x)[1][state], torch.randn(9, 1, 4)).layers


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: (x @ x.mT).tanh().softmax(-1) @ x, "more than q @ k, a scale and masks"),
        (lambda x: (x @ x.mT).softmax(-2) @ x, "not along the keys"),
        (lambda x: x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt(), "not along a last axis"),
    ],
)
def test_a_fusion_that_declines_says_why(model, reason):
    patches = patcher.patch(model, torch.randn(1, 2, 5, 4)).report.patches
    (declined,) = (patch for patch in patches if patch.name == "not_fused")
    assert reason in declined.why


class Scaled(nn.Module):
    def __init__(self, layer, compute):
        super().__init__()
        self.layer, self.compute = layer, compute

    def forward(self, x):
        return self.compute(self.layer, x)


GAIN, BIAS = fixed(4, 1, 1) + 3, fixed(1, 4, 1, 1)
FOLDS = {
    "a frozen norm": (nn.Conv2d(4, 4, 3), lambda f, x: (f(x) * GAIN + BIAS).relu(), 0),
    "from a constant": (nn.ConvTranspose2d(4, 4, 2), lambda f, x: BIAS - f(x) / GAIN, 0),
    "a layer scale": (nn.Linear(4, 4), lambda f, x: f(x) * GAIN.flatten(), 0),
    "before padding": (nn.Conv2d(4, 4, 3, padding=(1, 2), groups=4), lambda f, x: f(x * 2 + 1), 0),
    "far from the padding": (nn.Conv2d(4, 4, 3, padding=1), lambda f, x: f(x + 50), 1),
    "along the width": (nn.Conv2d(4, 4, 1), lambda f, x: f(x) * GAIN.flatten(), 1),
    "to more channels": (nn.Conv2d(4, 1, 1), lambda f, x: f(x) * GAIN, 1),
    "to a larger map": (nn.Conv2d(4, 4, 4), lambda f, x: f(x) + GAIN.flatten(), 1),
    "read twice": (nn.Conv2d(4, 4, 1), lambda f, x: ((y := f(x)) * GAIN, y), 1),
}


@pytest.mark.parametrize("name", FOLDS)
def test_gains_and_biases_go_into_the_weights(name, converts):
    layer, compute, left = FOLDS[name]
    layers = converts(Scaled(layer, compute), torch.randn(1, 4, 4, 4)).layers
    assert layers.count("BinaryOp") == left
    assert sum(kind.startswith(("Conv", "Deconv", "Gemm", "Inner")) for kind in layers) == 1
