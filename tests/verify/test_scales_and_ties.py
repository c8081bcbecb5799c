"""Large values must not hide small ones, and a near-tie is no fault."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rule_cases import fixed
from torch import nn

import patcher
from patcher.capture.dynamic import capture_all_sizes
from patcher.sources.subject import Subject
from patcher.verify import test_set
from patcher.verify.trials import FreshTrials, as_arrays, example_trials

TOLERANCE = 2e-2
WEIGHTS, GAINS = fixed(6, 16), torch.tensor([640.0, 640, 640, 640, 1, 1])


def verdict(model, stand_in, example):
    """On the results of `stand_in`, as if they were ncnn's."""
    subject = Subject(model, example)
    trials, program = example_trials(subject), capture_all_sizes(subject, ()).program
    trials += FreshTrials(subject, program, trials[0]).run()
    results = [as_arrays(stand_in(*trial.inputs)) for trial in trials]
    names = [f"out{place}" for place in range(len(results[0]))]
    return test_set.TestSet(names, trials).verdict(results, TOLERANCE)


def written_in_place(y):
    y = y.clone()
    y[..., :4] *= 640
    return y


def head(x):
    return F.linear(x, WEIGHTS)


MIXED = {
    "cat": lambda x: torch.cat([head(x)[:, :4] * 640, head(x)[:, 4:].sigmoid()], 1),
    "tiny part": lambda x: torch.cat([head(x)[:, :4], head(x)[:, 4:] * 1e-4], 1),
    "stack": lambda x: torch.stack([*(head(x) * 640).unbind(1)[:5], x.std(1)], 1),
    "gains": lambda x: head(x).tanh() * GAINS,
    "rows of weights": lambda x: F.linear(x, WEIGHTS * GAINS[:, None]).relu(),
    "norm": lambda x: F.layer_norm(head(x), [6], GAINS),
    "write": lambda x: written_in_place(head(x)),
    "gathered": lambda x: (head(x) * GAINS)[x[:, 0].topk(5).indices],
}


@pytest.mark.parametrize("name", MIXED)
def test_large_columns_do_not_hide_a_small_one(name):
    model, x = MIXED[name], torch.randn(20, 16)
    ((_, how),) = verdict(model, lambda x: model(x) * torch.tensor([1] * 5 + [0.7]), x).failures
    assert "that part's scale" in how
    assert not verdict(model, lambda x: model(x * 1.001), x).failures


def test_a_channel_near_zero_is_no_fault():
    bias = torch.tensor([0, 0, 0, 0, -9.0, -9])

    def model(x, error=0):
        y = F.linear(x, WEIGHTS, bias) + error
        return y[:1], torch.cat([y[:, :4], y[:, 4:].relu(), (y[:, 4:] - 20).sigmoid()], 1)

    assert not verdict(model, lambda x: model(x, 0.05), torch.randn(20, 16)).failures


def detections(y):
    """Two rounds of `topk`, and rows that show none of their indices."""
    best = y[:, 4:].amax(1).topk(40).indices
    scores, places = y[best, 4:].flatten().topk(40)
    rows = y[best][places // 2, :4] * 100, scores[:, None].sigmoid(), (places % 2)[:, None].float()
    return torch.cat(rows, 1)[None]


CHOICES = {
    "argmax": lambda y: y.argmax(1),
    "min": lambda y: y.min(1),
    "topk": lambda y: y.T.topk(50),
    "topk of the first axis": lambda y: y.topk(50, 0, largest=False).indices,
    "argsort": lambda y: y[:, 0].argsort(),
    "detections": detections,
    "threshold": lambda y: torch.where(y > 1, y, -1),
    "uint8": lambda y: (y.sigmoid() * 255).round().to(torch.uint8),
    "int16": lambda y: (y * 300).to(torch.int16),
}


@pytest.mark.parametrize("name", CHOICES)
def test_only_near_ties_are_forgiven(name):
    x, choose = torch.randn(2000, 16), CHOICES[name]
    error = torch.rand(2000, 6) * 2 - 1
    small = 0.003 if name == "int16" else 0.01
    near, far = (
        verdict(lambda x: choose(head(x)), lambda x, e=e: choose(head(x) + error * e), x)
        for e in (small, 2)
    )
    assert (near.failures, near.has_near_ties) == ([], True)
    assert far.failures


@pytest.mark.parametrize(
    ("model", "wrong"),
    [
        (lambda x: (head(x) * 9).round(), lambda x: (head(x) * 9).round() + 40),
        (lambda x: (head(x) * 300).short(), lambda x: (head(x) * 300).short() + 2),
        (lambda x: (x * 99).long(), lambda x: (x * 99).long() - 1),
        (lambda x: x.round().argmax(1), lambda x: 15 - x.round().flip(1).argmax(1)),
        (
            lambda x: head(x)[:, 0].topk(50).indices,
            lambda x: head(x)[:, 0].topk(50).indices[[*range(49), 48]],
        ),
    ],
    ids=["offset", "two levels", "exact operand", "exact tie", "one row twice"],
)
def test_what_rounding_cannot_explain_fails(model, wrong):
    assert verdict(model, wrong, torch.randn(2000, 16)).failures


def test_a_half_may_be_rounded_either_way():
    def model(x, error=0):
        return (x.tanh() * 0 + torch.arange(20) + 111.5 + error).round().to(torch.uint8)

    assert not verdict(model, lambda x: model(x, -1e-3), torch.randn(20)).failures


def test_an_output_that_is_only_rounding_noise_passes():
    def model(x):
        return (x - x.mean(1, keepdim=True)).sum(1)

    x = torch.randn(5, 37)
    assert not verdict(model, lambda x: model(x.flip(1)), x).failures
    assert verdict(model, lambda x: model(x) + 9e-5, x).failures
    assert verdict(lambda x: x * 1e-7, lambda x: x * 2e-7, x).failures


def test_pixels_and_labels_stay_in_fp16(tmp_path):
    """With 16 channels ARM would use Winograd's form, whose predicted error is over a level."""
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 3)).requires_grad_(False)

    def model(x):
        return (body(x).sigmoid() * 255).round().to(torch.uint8), body(x).argmax(1)

    x = torch.randn(1, 3, 64, 64)
    report = patcher.export(model, tmp_path / "m.pt", x).report
    assert report.precision.fp16_share == 1
    assert [finding.code for finding in report.findings] == ["ties"]
    pixels, labels = map(torch.from_numpy, patcher.load(tmp_path / "m")(x).values())
    assert (pixels.int() - model(x)[0]).abs().max() == 1
    assert (labels == model(x)[1]).float().mean() > 0.99


def test_scores_beside_pixels_keep_their_precision(converts):
    def model(x):
        scores = (F.linear(x, WEIGHTS[4:] * 1e-4, torch.ones(2)).relu() - 1) * 1e4
        return torch.cat([head(x)[:, :4].sigmoid() * 640, scores.sigmoid()], 1)

    x = torch.randn(20, 16)
    converted = converts(model, x, fp16=True)
    assert converted.result.report.precision.in_fp32
    np.testing.assert_allclose(converted.ncnn(x)[0][:, 4:], model(x)[:, 4:], atol=TOLERANCE)
