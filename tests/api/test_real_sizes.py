"""Replacements at the sizes of real models, within a bound on memory."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import patcher

pytestmark = pytest.mark.slow

PEAK_OF_A_RUN = """
import sys, numpy, patcher
patcher.load(sys.argv[1])(*numpy.load(sys.argv[2]).values())
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def distinct(*shape):
    count = int(np.prod(shape))
    return (torch.randperm(count) / count).reshape(shape)


TABLE = nn.Embedding(150_000, 32).requires_grad_(False)
CASES = {
    "topk of each class": (lambda x: (*x.topk(200), *x[0, :333].sort()), lambda: distinct(3, 3000)),
    "detector topk": (lambda x: x.flatten(1).topk(300), lambda: distinct(1, 8400, 80)),
    "vocabulary argmax": (lambda x: x.argmax(-1), lambda: torch.randn(1, 8, 150_000)),
    "segmentation argmax": (lambda x: x.argmax(1), lambda: torch.randn(1, 21, 512, 512)),
    "computed ids": (
        lambda ids: TABLE(ids + 1),
        lambda: torch.randint(149_999, (1, 4096)),
    ),
    "gather past one row of coordinates": (
        lambda x: x[(x[:999].abs() * 1024).long() * 211 % 3_000_001],
        lambda: torch.randn(3_000_001),
    ),
    "where over an image": (
        lambda x: torch.where(x > 0, x.log(), x),
        lambda: torch.randn(1, 3, 999, 999),
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", CASES)
def test_runs_in_under_a_gibibyte(name, converts, tmp_path):
    function, draw = CASES[name]
    converted = converts(function, draw())
    np.savez(tmp_path / "inputs.npz", draw().numpy())
    command = [sys.executable, "-c", PEAK_OF_A_RUN, converted.stem, tmp_path / "inputs.npz"]
    assert int(subprocess.check_output(command)) < 1 << 20  # KiB


def test_ties_in_topk_keep_their_order(tmp_path):
    x = torch.randint(9, (2, 999)).float()
    result = patcher.export(lambda x: x.topk(20).indices, tmp_path / "m.pt", x)
    assert [finding.code for finding in result.report.findings] == ["ties"]
    expected = x.argsort(descending=True, stable=True)[:, :20]
    assert patcher.load(tmp_path / "m")(x)["output"].tolist() == expected.tolist()


def test_topk_among_minus_infinity_names_real_places(tmp_path):
    def top(x):
        return x.masked_fill(x < 2.5, -torch.inf).topk(20)

    x = torch.randn(1, 1001)
    patcher.export(top, tmp_path / "m.pt", x, fp16=False)
    values, places = patcher.load(tmp_path / "m")(x).values()
    assert np.array_equal(values, top(x).values)
    assert 0 < np.isinf(values).sum() < 20
    assert len(set(places[0])) == 20
    assert np.array_equal(x[0, places[0]] < 2.5, np.isinf(values[0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sort().values,
        lambda x: x.scatter_add(0, x.long().abs(), x),
        lambda x: torch.fft.rfft(x).abs(),
    ],
)
def test_an_operator_whose_graph_would_be_quadratic_takes_a_long_input(function, tmp_path):
    patcher.export(function, tmp_path / "m.pt", torch.randn(20_000), fp16=False)
    (got,) = patcher.load(tmp_path / "m")(x := torch.randn(20_000)).values()
    np.testing.assert_allclose(got, wanted := function(x), atol=1e-4 * wanted.abs().max())


def test_a_cost_that_outgrows_the_one_graph_that_is_asked_for_is_refused(refused):
    finding, *_ = refused(lambda x: x.sort().values, torch.randn(20_000), max_count=9)
    assert finding.code == "unsupported-op"
    assert "more than" in finding.why
