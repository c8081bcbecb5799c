"""What a model keeps from call to call in Python, and what it draws with a seed of its own."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import patcher

CALLS = 0


def with_a_closure():
    calls = 0

    def fade(x):
        nonlocal calls
        calls += 1
        return x * min(1.0, 2 - calls / 400)

    return fade


def with_a_global():
    def beat(x):
        global CALLS
        CALLS += 1
        return x * 2 if CALLS % 100_000 == 0 else x * 3

    return beat


def with_an_object():
    seen = SimpleNamespace(totals={"calls": 0})

    def late(x):
        seen.totals["calls"] += 1
        return x * (seen.totals["calls"] > 5000)

    return late


class Window(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def forward(self, x):
        self.items.append(x)
        return x + self.items[0] if len(self.items) == 1000 else x * 2


class Tape(nn.Module):
    def __init__(self):
        super().__init__()
        self.tape = torch.zeros(1, 8)

    def forward(self, x):
        self.tape = torch.cat([self.tape, x])
        return x + self.tape[1] if len(self.tape) > 1000 else x * 2


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (with_a_closure, "calls changes"),
        (with_a_global, "CALLS changes"),
        (with_an_object, "seen.totals['calls'] changes"),
        (lambda: Window([]), "self.items grows"),
        (lambda: Window(deque(maxlen=1000)), "self.items grows"),
        (Tape, "self.tape grows"),
    ],
)
def test_what_matters_only_after_many_calls_is_refused(make, name, refused):
    (finding,) = refused(make(), torch.randn(1, 8))
    assert (finding.code, finding.origin.file) == ("state", __file__)
    assert name in finding.message


def test_a_count_and_a_log_that_the_model_never_reads_are_no_state(converts):
    calls, log = 0, []

    def model(x):
        nonlocal calls
        calls += 1
        log.append(x)
        return x.relu()

    assert converts(model, torch.randn(1, 8)).layers == ["Input", "ReLU"]


class Oscillator(nn.Module):
    def __init__(self, advance):
        super().__init__()
        self.time, self.advance = 0.25, advance

    def forward(self, x):
        self.time = self.advance(self.time)
        return torch.sin(x + self.time * 50)


@pytest.mark.parametrize("advance", [lambda t: t + 0.01, lambda t: 0.9 * t + 0.01])
def test_a_python_float_does_not_drift(advance, tmp_path):
    x = torch.randn(1, 8)
    patcher.export(model := Oscillator(advance), tmp_path / "m.pt", x)
    loaded = patcher.load(tmp_path / "m")
    for _ in range(6000):
        got, wanted = loaded(x)["output"], model(x)
    torch.testing.assert_close(torch.from_numpy(got), wanted, atol=2e-3, rtol=0)


def test_a_python_float_that_would_drift_is_refused(refused):
    (finding,) = refused(Oscillator(lambda t: (t + 0.01) % 6.28), torch.randn(1, 8))
    assert "time adds up" in finding.message


def test_a_trace_refuses_a_count_of_calls():
    with pytest.raises(patcher.ExportError, match=r"self\.time changes"):
        patcher.trace(Oscillator(lambda t: t + 1e-9), torch.randn(1, 8))


def test_a_loop_of_state_keeps_its_weights_whole(tmp_path):
    class Integrator(nn.Module):
        def __init__(self):
            super().__init__()
            self.keep, self.take = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
            nn.init.orthogonal_(self.keep.weight)
            self.register_buffer("held", torch.zeros(1, 64))

        def forward(self, x):
            self.held = self.keep(self.held) + self.take(x)
            return self.held

    model, samples = Integrator().eval(), list(torch.randn(200, 1, 64))
    options = {"quantize": "int8", "calibration": samples}
    report = patcher.export(model, tmp_path / "m.pt", samples[0], **options).report
    loaded = patcher.load(tmp_path / "m")
    got, wanted = [(loaded(x)["output"], model(x).detach().numpy()) for x in samples][-1]
    decibels = 10 * torch.tensor((wanted**2).sum() / ((got - wanted) ** 2).sum()).log10()
    assert decibels == pytest.approx(report.quantization.figures[0].value, abs=3)
    assert decibels > 25


def by_a_generator(x):
    return x @ torch.randn(8, 4, generator=torch.Generator().manual_seed(7))


def by_the_global_seed(x):
    torch.manual_seed(3)
    return x * torch.rand_like(x) + torch.empty(8).normal_()


@pytest.mark.parametrize("model", [by_a_generator, by_the_global_seed])
def test_a_seeded_draw_is_a_constant(model, converts):
    converted = converts(model, torch.randn(1, 8))
    assert len(converted.loaded.manifest.inputs) == 1
    converted.assert_matches(torch.randn(1, 8))


def test_a_generator_that_runs_on_gives_noise(tmp_path):
    source = torch.Generator().manual_seed(7)
    patcher.export(lambda x: x + torch.randn(8, generator=source), tmp_path / "m.pt", torch.ones(8))
    assert [blob.role for blob in patcher.load(tmp_path / "m").manifest.inputs] == [None, "noise"]


def test_an_interrupt_leaves_no_mode_on(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    def model(x):
        Passing().__enter__()  # as if the interrupt came before its `try`
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        patcher.export(model, tmp_path / "m.pt", torch.ones(8))
    assert _get_current_dispatch_mode() is None
    assert torch.is_grad_enabled()
