"""State is found from the write, wherever it is kept, however long its delay."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import patcher


class Line:
    """What goes in comes out 60 calls later, which no few trials would see."""

    def __init__(self):
        self.past = torch.zeros(60, 3)

    def replaced(self, x):
        oldest, self.past = self.past[0], torch.cat([self.past[1:], x[None]])
        return x + oldest

    def in_place(self, x):
        y = x + self.past[0]
        self.past.copy_(torch.cat([self.past[1:], x[None]]))
        return y


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lines, self.clock = [Line(), Line()], SimpleNamespace(ticks=0)

    def forward(self, x):
        self.clock.ticks += 1
        return self.lines[1].in_place(self.lines[0].replaced(x)) * self.clock.ticks


def test_state_in_plain_objects_is_carried(tmp_path):
    model = Holder()
    untouched = copy.deepcopy(model)
    patcher.export(model, tmp_path / "m.pt", torch.randn(3))
    assert model.clock.ticks == 0
    assert not any(line.past.any() for line in model.lines)
    loaded = patcher.load(tmp_path / "m")
    for x in torch.randn(130, 3):
        np.testing.assert_allclose(loaded(x.numpy())["output"], untouched(x), atol=1e-3)


@pytest.mark.parametrize("write", [Line.replaced, Line.in_place])
def test_state_outside_the_model_is_refused_at_the_line_that_reads_it(write, refused):
    line = Line()
    (finding,) = refused(lambda x: write(line, x), torch.randn(3))
    assert finding.code == "state"
    assert "x + " in finding.origin.source


def test_a_window_that_is_read_only_once_it_is_full_is_refused(refused):
    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.frames = []

        def forward(self, x):
            self.frames = [*self.frames[-39:], x]
            return x - self.frames[0] if len(self.frames) == 40 else x

    assert [finding.code for finding in refused(Window(), torch.randn(3))] == ["state"]


def test_a_trace_cannot_carry_state():
    with pytest.raises(patcher.ExportError, match=r"error\[state\]"):
        patcher.trace(Holder(), torch.randn(3))


def test_what_is_kept_and_never_read_back_is_not_state():
    kept = {"total": torch.zeros(3), "scratch": torch.zeros(2, 3)}

    def model(x):
        kept["total"] += x
        kept["scratch"][0] = x * 2
        kept.setdefault("zeros", torch.zeros_like(x))
        return kept["scratch"].sum(0) + kept["zeros"]

    assert patcher.check(model, torch.randn(3)) == []
