"""The manifest claims only sizes that follow from the graph, and the trials cover them."""

import subprocess

import numpy as np
import pnnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher
from patcher.capture.dynamic import capture_all_sizes
from patcher.interface.describe import describe
from patcher.interface.size_conditions import valid_sizes
from patcher.sources.subject import Subject


def tried(converted):
    return [shapes[0] for shapes in converted.loaded.manifest.verification["input_shapes"]]


def test_both_sides_of_a_bound_between_the_examples(converts):
    def model(x):
        return x[:, :12].amax(1), x[:, -12:].sum(1), x.narrow(1, 0, min(x.shape[1], 12)).mean(1)

    converted = converts(model, torch.randn(1, 8), inputs2=torch.randn(1, 13))
    for length in (3, 12, 50):
        converted.assert_matches(torch.arange(float(length))[None])


def test_axes_are_tried_apart_and_at_odd_sizes(converts):
    pool = nn.MaxPool2d(2, 2, 1, ceil_mode=True)
    converted = converts(pool, torch.randn(1, 2, 8, 8), inputs2=torch.randn(1, 2, 12, 12))
    sides = np.array(tried(converted))[:, 2:]
    assert set(np.sign(sides[:, 0] - sides[:, 1])) == {-1, 0, 1}
    assert (sides % 2).any(0).all()
    assert (sides > 12).any(0).all()
    converted.assert_matches(torch.randn(1, 2, 17, 6))


def test_a_table_limits_a_sum_of_sizes_and_equal_sizes_are_one(converts):
    table = nn.Embedding(30, 1).requires_grad_(False)

    def model(a, b, gains):
        joined = torch.cat([a * gains, b])
        return joined + table(torch.arange(joined.shape[0]))[:, 0]

    def inputs(m, n):
        return torch.randn(m), torch.randn(n), torch.randn(m)

    converted = converts(model, *inputs(4, 6), inputs2=inputs(7, 8))
    assert [blob.shape for blob in converted.loaded.manifest.inputs] == [
        ["size0"], ["size1"], ["size0"]
    ]  # fmt: skip
    converted.assert_matches(*inputs(20, 10))
    assert converted.ncnn(*inputs(3, 27))[0].shape == (30,)
    with pytest.raises(patcher.UsageError, match=r"axis 0 of \S+ \+ axis 0 of \S+ is at most 30"):
        converted.ncnn(*inputs(16, 15))


def test_conditions_read_as_a_person_would_write_them(converts):
    def model(image):
        half = F.max_pool2d(image, 2)
        half = half + F.interpolate(F.max_pool2d(half, 2), scale_factor=2)
        return image + F.interpolate(half, scale_factor=2)

    converted = converts(model, torch.randn(1, 3, 8, 8), inputs2=torch.randn(1, 3, 16, 8))
    assert converted.loaded.manifest.conditions == ["size0 % 4 == 0"]
    with pytest.raises(patcher.UsageError, match=r"the height of \S+ is a multiple of 4"):
        converted.ncnn(torch.randn(1, 3, 10, 8))


@pytest.mark.parametrize(
    ("model", "lengths", "bounds", "conditions"),
    [
        (
            lambda x: x if x.shape[0] // 2 * 2 < x.shape[0] else -x,
            (7, 9),
            (1, None),
            ["size0 % 2 == 1"],
        ),
        (lambda x: x.split(16)[-1], (20, 30), (17, 32), []),
        (lambda x: x if 24 // (x.shape[0] // 2) > 0 else -x, (8, 12), (2, 49), []),
        (lambda x: x[None].squeeze(1) * 2, (7, 9), (2, None), []),
    ],
    ids=["odd", "one run", "zero divisor", "squeeze"],
)
def test_the_valid_sizes(model, lengths, bounds, conditions):
    subject = Subject(model, *map(torch.randn, lengths))
    program = capture_all_sizes(subject, ()).program
    valid = valid_sizes(program, program, subject.examples)
    manifest = describe(program, ["x"], ["y"], [torch.float32], {}, valid)
    assert (*valid.ranges.values(), manifest.conditions) == (bounds, conditions)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model",
    [
        nn.Upsample(scale_factor=2, mode="bicubic"),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(scale_factor=0.7, mode="bilinear"),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveMaxPool2d(3),
        lambda x: F.interpolate(x, (5, 5), mode="bilinear", antialias=True),
        lambda x: F.adaptive_avg_pool2d(x, (x.shape[2] // 2, 3)),
    ],
)
def test_resampling_along_dynamic_axes(model, converts):
    converted = converts(model, torch.randn(1, 2, 8, 9), inputs2=torch.randn(1, 2, 12, 14))
    for size in ((7, 22), (19, 9)):
        converted.assert_matches(torch.randn(1, 2, *size))


def test_blobs_that_pnnx_gives_too_few_axes(converts):
    def model(x, unused):
        pooled = F.adaptive_avg_pool1d(x[0], 1)
        return F.pad(pooled, (1, 2)), x * F.adaptive_avg_pool1d(x.abs(), 1).sigmoid()

    converted = converts(model, torch.randn(1, 4, 4), torch.randn(2, 3, 3, 1, 3))
    assert converted.layers.count("Pooling1D") == 1


def test_a_saved_trace_fails_at_sizes_that_it_would_get_wrong(tmp_path):
    def reloaded(model):
        patcher.trace(model, torch.randn(1, 2, 8), check_trace=False).save(tmp_path / "m.pt")
        return torch.jit.load(tmp_path / "m.pt")

    longer, convolution = torch.randn(1, 2, 16), nn.Conv1d(2, 2, 3)
    torch.testing.assert_close(reloaded(convolution)(longer), convolution(longer))
    scaled = reloaded(lambda x: x / x.shape[2])
    for x in (longer, longer[..., :1]):
        with pytest.raises(RuntimeError):
            scaled(x)
    subprocess.run([pnnx.EXEC_PATH, "m.pt", "inputshape=[1,2,8]"], cwd=tmp_path, check=True)
    assert (tmp_path / "m.ncnn.param").read_text().splitlines()[1] == "2 2"  # layers and blobs


def restored_after_halving(x):
    y = x.unfold(1, 2, 2).mean(-1).repeat_interleave(2, 1)
    if y.shape[1] < x.shape[1]:
        y = torch.nn.functional.pad(y, (0, 0, 0, x.shape[1] - y.shape[1]))
    return y * 2


def cropped_only_if_needed(x):
    return (x[:, : -(x.shape[1] % 4)] if x.shape[1] % 4 == 3 else x[:, : x.shape[1] // 4 * 4]) * 2


@pytest.mark.parametrize("model", [restored_after_halving, cropped_only_if_needed])
def test_a_branch_that_neither_example_takes_is_looked_into(model, converts):
    converted = converts(model, torch.randn(1, 12, 3), inputs2=torch.randn(1, 20, 3))
    assert not converted.loaded.manifest.conditions
    for length in range(8, 16):
        converted.assert_matches(torch.randn(1, length, 3))


def test_a_branch_that_no_graph_can_share_stays_a_condition(converts):
    def model(x):
        return x.sin() if x.shape[1] % 2 else x.cos()

    loaded = converts(model, torch.randn(1, 12, 3), inputs2=torch.randn(1, 20, 3)).loaded
    with pytest.raises(patcher.UsageError, match="multiple of 2"):
        loaded(torch.randn(1, 13, 3))


def test_sizes_that_were_added_are_given_up_if_they_do_not_convert(converts):
    def model(x):
        spare = x.shape[1] % 2
        return x * 2 + torch.linalg.eigvalsh(x[0, :3]) * spare if spare else x * 2

    converted = converts(model, torch.randn(1, 12, 3), inputs2=torch.randn(1, 20, 3))
    assert converted.result.report.ok
    assert len(converted.loaded.manifest.conditions) == 1


def test_windows_of_a_padded_map_leave_no_condition(converts):
    def model(x):
        for _ in range(2):
            _, channels, high, wide = (x := F.avg_pool2d(x, 2)).shape
            y = F.pad(x, (0, (3 - wide % 3) % 3, 0, -high % 3))
            windows = y.view(channels, y.shape[2] // 3, 3, y.shape[3] // 3, 3).transpose(2, 3)
            y = windows.contiguous().view(channels, -1, 9).softmax(-1).view(windows.shape)
            x = y.transpose(2, 3).reshape(1, channels, -1, y.shape[2] * 3)[..., :high, :wide]
        return x

    converted = converts(model, torch.randn(1, 2, 28, 32), inputs2=torch.randn(1, 2, 44, 52))
    assert not converted.loaded.manifest.conditions
    converted.assert_matches(torch.randn(1, 2, 36, 41))


def test_a_formula_that_ncnn_cannot_read_is_refused(refused):
    def model(x):
        length = x.shape[1]
        for step in 2, 3, 5:
            length += (step - length % step) % step
        return x.repeat(1, 4, 1)[:, :length] * 2

    (finding,) = refused(model, torch.randn(1, 13, 3), inputs2=torch.randn(1, 47, 3))
    assert "which ncnn cannot read" in finding.why
