"""`patcher.selective_scan`, against a float64 loop, in PyTorch and in ncnn."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher
from patcher import selective_scan

pytestmark = pytest.mark.slow


def loop(u, delta, A, B, C, D, z, bias, initial):
    u, delta, A, B, C, state = (x.double() for x in (u, delta, A, B, C, initial))
    delta = F.softplus(delta + bias[:, None])
    delta, B, C = (x.repeat_interleave(u.shape[1] // x.shape[1], 1) for x in (delta, B, C))
    A, y = A.repeat_interleave(u.shape[1] // len(A), 0), torch.empty_like(u)
    for t in range(u.shape[-1]):
        step = delta[..., t, None]
        state = (step * A).exp() * state + step * u[..., t, None] * B[..., t]
        y[..., t] = (state * C[..., t]).sum(-1)
    return (y + D[:, None] * u) * F.silu(z), state


class Scan(nn.Module):
    def __init__(self, groups=2, heads=None, steps=1.0, **options):
        super().__init__()
        self.groups, self.width, self.steps, self.options = groups, heads or 12, steps, options
        self.A = -torch.rand(self.width, 1 if heads else 5) * (16 if steps > 1 else 2)
        self.D, self.bias = torch.randn(12), torch.randn(self.width) - 2

    def inputs(self, length, batch=1):
        u, z = torch.randn(2, batch, 12, length)
        B, C = torch.randn(2, batch, self.groups, 5, length)
        delta = torch.randn(batch, self.width, length) * self.steps
        return u, delta, B, C, z, torch.randn(batch, 12, 5)

    def forward(self, u, delta, B, C, z, initial):
        fixed = self.D, z, self.bias, True, True, initial
        return selective_scan(u, delta, self.A, B, C, *fixed, **self.options)

    def assert_exact(self, run, *inputs):
        u, delta, B, C, z, initial = inputs
        expected = loop(u, delta, self.A, B, C, self.D, z, self.bias, initial)
        for got, want in zip(run(*inputs), expected, strict=True):
            assert (got - want).abs().max() <= 1e-5 * want.abs().max()


FORMS = {
    "chunked": {},
    "odd chunks": {"chunk_size": 3},
    "pairwise": {"method": "pairwise"},
    "heads": {"heads": 4},
    "log": {"method": "log"},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("length", "batch", "groups"), [(1, 1, 1), (7, 3, 4), (331, 2, 2)])
def test_any_shape(form, length, batch, groups):
    scan = Scan(groups, **FORMS[form])
    scan.assert_exact(scan, *scan.inputs(length, batch))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 2])
def test_strong_decay_and_large_steps_in_ncnn(form, batch, converts):
    scan = Scan(steps=1 if form == "log" else 40, **FORMS[form])
    converted = converts(scan, *scan.inputs(61, batch))
    scan.assert_exact(converted.ncnn, *scan.inputs(61, batch))
    assert "float64 loop" in str(converted.result.report)


def test_the_log_form_refuses_data_that_would_overflow():
    scan = Scan(steps=40, method="log")
    with pytest.raises(patcher.UsageError, match="would overflow"):
        scan(*scan.inputs(30))


def test_the_files_of_the_log_form_refuse_such_data_too(converts):
    scan = Scan(steps=1, method="log")
    u, delta, *others = scan.inputs(30)
    converted = converts(scan, u, delta, *others)
    with pytest.raises(patcher.UsageError, match="no chunk of a scan in the log form decays"):
        converted.ncnn(u, delta.abs() * 40, *others)


@pytest.mark.parametrize("form", ["chunked", "heads"])
def test_a_dynamic_length_has_a_bound_that_the_loader_keeps_to(form, converts):
    scan = Scan(**FORMS[form])
    scan.A *= 1e-3  # so that the first step still counts at the last
    converted = converts(scan, *scan.inputs(16), inputs2=scan.inputs(48))
    most = converted.loaded.manifest.sizes["size0"]["max"]
    assert most > 4000
    for length in (1, 16, 33, most):
        scan.assert_exact(converted.ncnn, *scan.inputs(length))
    with pytest.raises(patcher.UsageError, match=f"to {most}"):
        converted.ncnn(*scan.inputs(most + 1))


def test_it_can_be_traced_and_trained():
    scan = Scan()
    inputs = scan.inputs(20)
    with pytest.warns(torch.jit.TracerWarning):
        scan.assert_exact(torch.jit.trace(scan, inputs), *scan.inputs(20))
    scan(inputs[0].requires_grad_(), *inputs[1:])[0].sum().backward()
    assert inputs[0].grad.abs().sum() > 0


def test_the_short_forms_of_b_and_c():
    u, A, B, C = torch.rand(2, 6, 9), -torch.rand(6, 3), torch.randn(2, 3, 9), torch.randn(6, 3)
    spelt_out = B[:, None].expand(2, 6, 3, 9), C[:, :, None].expand(2, 6, 3, 9)
    torch.testing.assert_close(selective_scan(u, u, A, B, C), selective_scan(u, u, A, *spelt_out))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"B": torch.ones(1, 9, 3)}, r"B must be \[1, 1, 3, 9\]"),
        ({"C": torch.ones(1, 4, 3, 9)}, "C must be"),
        ({"u": torch.ones(6, 9)}, "batch, channels, length"),
        ({"D": torch.ones(3)}, "D must be"),
        ({"method": "fast"}, "one of chunked"),
        ({"chunk_size": 0}, "positive"),
    ],
)
def test_bad_arguments(change, complaint):
    u, B = torch.ones(1, 6, 9), torch.ones(1, 3, 9)
    with pytest.raises(patcher.UsageError, match=complaint):
        selective_scan(**{"u": u, "delta": u, "A": torch.ones(6, 3), "B": B, "C": B, **change})
