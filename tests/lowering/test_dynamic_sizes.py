"""Sizes that differ between two examples."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from rule_cases import fixed
from torch import nn

import patcher

pytestmark = pytest.mark.slow

PLACES = nn.Embedding(40, 6).requires_grad_(False)
LSTM = nn.LSTM(6, 4, batch_first=True).requires_grad_(False)


def causal_attention(x):
    heads = x.view(1, -1, 2, 3).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def padded_only_if_needed(x):
    if missing := -x.shape[1] % 4:
        x = F.pad(x, (0, 0, 0, missing))
    return x.view(1, -1, 24).sum(-1)[:, : (x.shape[1] + 3) // 4]


def buckets(x):
    """As in T5: at 16 and at 32 the logarithm lands on a whole number."""
    distance = torch.arange(x.shape[1]) + 8
    return (torch.log(distance.float() / 8) / torch.log(torch.tensor(16.0)).item() * 8).long()


def sized_with_tensors(x):
    half = torch.ceil(torch.tensor(x.shape[1]) / 2).long()
    return x[:, :half]


FUNCTIONS = {
    "a write to no place": lambda x: x.slice_scatter(x[..., 6::3], 2, 6, 6, 3) * 2,
    "positions": lambda x: F.dropout(x + PLACES(torch.arange(x.shape[1])), 0.5, False),
    "table slice": lambda x: x + fixed(1, 40, 6)[:, : x.shape[1]],
    "mean of a table slice": lambda x: x[:, 1:].sum(1) + fixed(40, 6)[: x[:, 1:].shape[1]].mean(0),
    "slices": lambda x: (x[:, 2:], x[:, :-1], x[:, -1], x[:, 1::2], x.flip(1), x.roll(1, 1)),
    "sizes as indices": lambda x: (x[:, x.shape[1] // 2], x[0, -x.shape[1] // 3, 1:]),
    "size as a number": lambda x: (x.std(1), x / x.shape[1] ** 0.5, x * x.numel()),
    "int and len": lambda x: x + torch.arange(int(x.shape[1]))[:, None] / len(x[0]),
    "padding": lambda x: [F.pad(x.mT, (1, x.shape[1] % 3), m) for m in ("constant", "reflect")],
    "selection": lambda x: (*x.topk(2, 1), x.argmax(1), x.sort(1).values),
    "triangle": lambda x: (x @ x.mT).triu(1),
    "resize": lambda x: F.interpolate(x.mT, x.shape[1] * 3 // 2, mode="linear"),
    "repeat": lambda x: x[:, :1].repeat(1, x.shape[1], 2),
    "fourier mixing": lambda x: torch.fft.fftn(x, dim=(1, 2), norm="ortho").real,
    "fourier filter": lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1) ** 2, x.shape[1], 1),
    "overlapping rows": lambda x: x.as_strided((x.shape[1] - 1, 2, 6), (6, 6, 1)) * 2,
    "overlapping values": lambda x: x.as_strided((x.shape[1], 4), (5, 1), 1) * 2,
    "recurrent": lambda x: LSTM(x),
    **{
        f.__name__: f
        for f in (causal_attention, padded_only_if_needed, buckets, sized_with_tensors)
    },
}


def sequence(length):
    return torch.randn(1, length, 6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_lengths(name, converts):
    converted = converts(FUNCTIONS[name], sequence(8), inputs2=sequence(13))
    for length in (5, 10, 31):
        converted.assert_matches(sequence(length))


def test_dynamic_batch_height_and_width(converts):
    convolution = nn.Conv2d(3, 4, 3, 2).requires_grad_(False)

    def model(x):
        y = convolution(x)
        y = y - y.mean(0) + torch.arange(y.shape[-1])
        return F.interpolate(y, x.shape[-2:], mode="bilinear"), y.flatten(2).mT.softmax(1)

    converted = converts(model, torch.randn(2, 3, 9, 9), inputs2=torch.randn(3, 3, 14, 12))
    converted.assert_matches(torch.randn(5, 3, 7, 20))


def test_the_manifest_has_the_valid_range_and_the_loader_keeps_to_it(converts):
    def model(x, y):
        pairs = (x + y + PLACES(torch.arange(x.shape[1]))).view(1, -1, 12)
        return F.avg_pool1d(pairs.mT, 3, 1)

    converted = converts(model, sequence(8), sequence(8), inputs2=(sequence(12), sequence(12)))
    manifest = json.loads(converted.stem.with_suffix(".patcher.json").read_text())
    assert [blob["shape"] for blob in manifest["inputs"]] == [[1, "size0", 6]] * 2
    assert manifest["sizes"]["size0"]["max"] == 40
    assert len({str(shapes) for shapes in manifest["verification"]["input_shapes"]}) >= 3
    assert converted.ncnn(sequence(40), sequence(40))[0].shape == (1, 12, 18)
    for lengths, complaint in (
        ((42, 42), "to 40"),
        ((4, 4), "must be from"),
        ((9, 9), "must meet"),
        ((8, 10), r"args.1 must be \[1, size0, 6\]"),
    ):
        with pytest.raises(patcher.UsageError, match=complaint):
            converted.ncnn(*map(sequence, lengths))


def test_the_range_reaches_down_to_one_where_ncnn_proves_it(converts):
    converted = converts(lambda x: x.cumsum(1).tanh(), sequence(8), inputs2=sequence(13))
    assert converted.loaded.manifest.sizes == {"size0": {"min": 1, "max": None}}


def test_an_example_of_size_one(converts):
    converts(causal_attention, sequence(1), inputs2=sequence(6)).assert_matches(sequence(9))


def test_a_python_loop_over_a_size_is_named(refused):
    def model(x):
        return sum(x[:, step] * step for step in range(x.shape[1]))

    (finding,) = refused(model, sequence(4), inputs2=sequence(6))
    assert finding.code == "fixed-size"
    assert "range(x.shape[1])" in finding.origin.source
    assert "shape[1] ==" in finding.why


def test_a_branch_on_a_size_bounds_the_range(converts, refused):
    def model(x):
        return x * 2 if x.shape[1] <= 20 else x * 3

    converted = converts(model, sequence(4), inputs2=sequence(6))
    assert converted.loaded.manifest.sizes["size0"]["max"] == 20
    assert refused(model, sequence(4), inputs2=sequence(30))[0].code == "fixed-size"


def test_a_torchscript_trace_keeps_its_sizes_dynamic(converts):
    def model(x):
        return x.view(1, x.size(1) * 2, 3)[:, : x.size(1) // 2].var(-1)

    traced = torch.jit.trace(model, sequence(8))
    converts(traced, sequence(8), inputs2=sequence(13)).assert_matches(sequence(21))


class SameConvolution(nn.Conv2d):
    """Pads as TensorFlow does, so that the result has ceil(size / stride) places."""

    def forward(self, x):
        amounts, kernel, stride = [], self.kernel_size[0], self.stride[0]
        for size in reversed(x.shape[2:]):
            total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
            amounts += [total // 2, total - total // 2]
        return super().forward(F.pad(x, amounts))


def test_same_padding_follows_the_parity_at_each_level(converts):
    model = nn.Sequential(*(SameConvolution(4, 4, kernel, 2) for kernel in (3, 3, 5)))
    converted = converts(model, torch.randn(1, 4, 32, 32), inputs2=torch.randn(1, 4, 48, 64))
    for size in ((33, 41), (50, 36), (67, 27)):
        converted.assert_matches(torch.randn(1, 4, *size))
    assert len(converted.layers) < 25


def in_windows(x, window):
    x = F.pad(x, (0, 0, 0, window))[:, : -(-x.shape[1] // window) * window]
    return x.unflatten(1, (-1, window)).mean(2).cumsum(1)


def test_a_size_that_is_equal_in_both_examples_stays_dynamic(converts):
    converted = converts(lambda x: in_windows(x, 8), sequence(18), inputs2=sequence(22))
    for length in (11, 25, 70):
        converted.assert_matches(sequence(length))


def test_a_trace_names_the_second_shape_that_keeps_it_dynamic():
    with pytest.warns(UserWarning, match=r"inputshape2=\[1,16,6\]"):
        patcher.trace(lambda x: in_windows(x, 8), sequence(18), inputs2=sequence(22))


def test_a_size_that_never_varied_is_a_condition(converts):
    converted = converts(lambda x: in_windows(x, 200), sequence(280), inputs2=sequence(300))
    converted.assert_matches(sequence(390))
    with pytest.raises(patcher.UsageError, match="from 201 to 400"):
        converted.ncnn(sequence(401))


def test_a_size_is_rounded_down_below_zero(converts):
    def model(x):
        half = x[:, ::2]
        return x[:, : x.shape[1] + (-half.shape[1] // 2)]

    converted = converts(model, sequence(9), inputs2=sequence(14))
    for length in (6, 11, 16, 21):
        converted.assert_matches(sequence(length))


def test_patches_of_a_strided_map(converts):
    stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, 2, 1))
    stem.eval().requires_grad_(False)

    def model(x):
        y = stem(x)
        rows, columns = (math.ceil(size / 2) for size in y.shape[2:])
        y = y.reshape(1, 4, rows, 2, columns, 2).permute(0, 1, 3, 5, 2, 4)
        return y.reshape(1, 4, -1, rows * columns).softmax(-1)

    converted = converts(model, torch.randn(1, 3, 16, 16), inputs2=torch.randn(1, 3, 32, 40))
    converted.assert_matches(torch.randn(1, 3, 23, 48))
    with pytest.raises(patcher.UsageError, match="must meet"):
        converted.ncnn(torch.randn(1, 3, 20, 16))
