"""Verification must fail when it should."""

import numpy as np
import pytest
import torch
from torch import nn

import patcher
from patcher.verify.compare import compare
from patcher.verify.fresh import Spread, draw, with_steps


def helper(x):
    return x.abs()


def uses_helper(x):
    return helper(x)


def test_a_wrong_rule_is_caught(refused, own_patches):
    @patcher.rule(torch.ops.aten.atan2, why="test")
    def one_quadrant(y, x):
        return (y / x).atan()

    (finding,) = refused(torch.atan2, torch.randn(30), torch.randn(30))
    assert finding.code == "mismatch"
    assert "a rule is wrong" in finding.why


def test_a_patch_that_is_right_on_the_example_alone_is_caught(refused, own_patches):
    example = torch.randn(30)

    @patcher.module_patch(f"{__name__}:helper", why="test")
    def remembered(x):
        return x * example.sign()

    (finding,) = refused(uses_helper, example)
    assert "random inputs" in finding.message
    assert "module patch" in finding.why


BRANCHES = {
    "branch": lambda x: x * 2 if x.mean() > -1 else x,
    "number": lambda x: x / x.abs().max().item(),
    "list": lambda x: x * max(x.tolist()),
    "numpy": lambda x: torch.from_numpy(np.cumsum(x.numpy())) + x,
    "size": lambda x: x * len(bin(2 ** len(x[x > 0]))),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_frozen_value_that_matters_fails_with_its_line(name, refused):
    (finding,) = refused(BRANCHES[name], torch.randn(30))
    assert finding.code == "frozen-value"
    assert finding.origin.source.startswith(f'"{name}"')


def test_a_shortcut_for_an_unpadded_example_is_caught(refused):
    def model(x, mask):
        return x if mask.all() else x * mask

    assert refused(model, torch.randn(9), torch.ones(9).bool())[0].code == "frozen-value"


def test_a_harmless_branch_is_a_warning(converts):
    def model(x):
        assert not x.isnan().any()
        return x.relu() if x.min() < 0 else x

    findings = converts(model, torch.randn(30)).result.report.findings
    assert [(f.code, f.severity) for f in findings] == [("frozen-value", "warning")] * 2


def test_an_integer_beyond_float32_is_a_finding(refused):
    (finding,) = refused(lambda x: (x * 1_000_003 + 1) % 7, torch.arange(100))
    assert finding.code == "large-integer"


def test_a_model_that_keeps_state_matches_call_after_call(tmp_path):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(9))

        def forward(self, x):
            return self.total.add_(x).clone()

    model, calls = Running(), torch.randn(20, 9)
    patcher.export(model, tmp_path / "m.pt", torch.randn(9))
    loaded = patcher.load(tmp_path / "m")
    assert not model.total.any()
    totals = [loaded(x.numpy())["output"] for x in calls]
    np.testing.assert_allclose(totals, calls.cumsum(0), atol=1e-5)


def test_random_numbers_become_an_input_but_not_in_a_trace(tmp_path):
    def model(x):
        return x + torch.randn(900)

    patcher.export(model, tmp_path / "m.pt", torch.randn(900))
    loaded = patcher.load(tmp_path / "m")
    first, second = (loaded(np.zeros(900))["output"] for _ in range(2))
    assert (first - second).std() == pytest.approx(2**0.5, abs=0.2)
    with pytest.raises(patcher.ExportError, match="random"):
        patcher.trace(model, torch.randn(900))


def test_a_result_of_nan_proves_nothing(refused):
    assert refused(torch.sqrt, -torch.rand(9))[0].code == "unverifiable"


def test_the_tolerance_follows_fp16_and_can_be_set(converts, refused):
    model, x = nn.Linear(64, 64), torch.randn(1, 64)
    (full,), (half,) = (converts(model, x, fp16=f).result.report.errors for f in (False, True))
    assert (full.tolerance, half.tolerance) == (1e-3, 2e-2)
    assert full.error < 1e-6 < half.error
    assert "fp16" in refused(model, x, fp16=True, tolerance=1e-6)[0].next


@pytest.mark.parametrize(
    ("expected", "actual", "passes"),
    [
        ([1000.0, 0], [1000.5, 0.5], True),
        ([1e-6, 0], [2e-6, 0], False),
        ([1.0, np.inf, np.nan], [1, np.inf, np.nan], True),
        ([1.0, 2], [1, np.nan], False),
        ([1.0, np.inf], [1, 3e38], False),
        ([100_000, 1], [100_001, 1], False),
        ([True, False], [1, 1e-6], False),
        ([[1.0, 1, 1]] * 2, [[1.0, 1]] * 3, False),
    ],
)
def test_comparison(expected, actual, passes):
    assert compare(np.array(expected), np.array(actual, float), 1e-3, 0).passes == passes


def draws(example, vocabulary=None):
    rng = np.random.default_rng(0)
    return torch.stack(
        [draw(example, example.shape, vocabulary, Spread.WIDE, rng) for _ in range(30)]
    )


def test_fresh_inputs_keep_to_the_domain():
    ids = draws(torch.tensor([[5, 6, 7, 6, 2]]), vocabulary=50)
    assert ids.min() >= 0
    assert 40 < ids.max() < 50
    masks = draws(torch.ones(1, 9).long())
    assert masks[..., 0].all()
    assert (masks.diff() <= 0).all()
    assert len(masks.sum(-1).unique()) > 3
    assert draws(torch.rand(40)).min() >= 0
    signed = torch.randn(40)
    assert (draws(signed).sign() != signed.sign()).any(0).all()


def seen_by(model, example):
    seen = []

    def watched(x):
        seen.extend([x.clone()] if type(x) is torch.Tensor else [])
        return model(x)

    return patcher.check(watched, example), seen


@pytest.mark.parametrize(
    "example", [torch.full((8,), 5), torch.zeros(8), torch.ones(8).bool(), torch.tensor(0)]
)
def test_fresh_inputs_differ_from_a_constant_example(example):
    findings, seen = seen_by(lambda x: x * 2.0, example)
    assert not findings
    assert sum(not torch.equal(x, example) for x in seen) >= 2


def test_a_model_that_takes_only_its_example_is_not_verified():
    def model(x):
        torch.testing.assert_close(x, torch.arange(6))
        return x * 2

    assert "unverifiable" in [finding.code for finding in patcher.check(model, torch.arange(6))]


def test_fresh_floats_land_on_the_steps_that_their_range_suggests():
    rng = np.random.default_rng(0)
    pixels, shares, small = torch.rand(999) * 255, torch.rand(999), torch.randn(999) * 0.3
    assert (with_steps(pixels, rng) % 1 == 0).sum() > 100
    assert torch.isin(with_steps(shares, rng), torch.arange(256) / 255).sum() > 100
    assert torch.equal(with_steps(small, rng), small)
    assert (draws(pixels.round()) % 1 == 0).all()


def test_causal_attention_hides_the_future_from_large_scores(converts):
    def model(q, k):
        return nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True)

    q, k = torch.randn(2, 1, 2, 6, 8)
    converts(model, q, k, fp16=True).assert_matches(q * 300, k * 300)
