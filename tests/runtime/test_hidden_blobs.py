"""State, noise and guards pass through extra blobs, which the loader looks after."""

import copy
import json
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import patcher


@pytest.fixture
def exported(tmp_path):
    def export(model, *inputs, **options):
        result = patcher.export(model, tmp_path / "m.pt", inputs, fp16=False, **options)
        return patcher.load(tmp_path / "m"), result

    return export


def roles(loaded):
    return [blob.role for blob in loaded.manifest.inputs + loaded.manifest.outputs if blob.role]


def assert_same_over_calls(loaded, model, shape, calls=25):
    for x in torch.randn(calls, *shape):
        (actual,) = loaded(x.numpy()).values()
        np.testing.assert_allclose(actual, model(x).detach(), atol=1e-4)


class Stream(nn.Module):
    """Keeps state in each way that people do, and other things that are not state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("line", torch.arange(36.0).reshape(12, 3))
        self.register_buffer("scratch", torch.zeros(3))
        self.window, self.hidden = deque([torch.ones(3)] * 2, 2), None
        self.step, self.calls, self.log = 0, 0, []
        self.mix = nn.Linear(3, 3)

    def forward(self, x):
        self.mix.weight.data.clamp_(-0.3, 0.3)
        self.scratch.copy_(x * 2)
        if self.hidden is None:
            self.hidden = torch.zeros_like(x)
        self.hidden = self.mix(self.hidden + x).tanh()
        y = self.line[0] + self.window[0] + self.hidden * self.step + self.scratch
        self.line.copy_(torch.cat([self.line[1:], x[None]]))
        self.window.append(x)
        self.step, self.calls = self.step + 1, self.calls + 1
        self.log.append(y)
        return y


def test_what_forward_keeps_is_carried_and_reset(exported):
    model = Stream().eval()
    loaded, result = exported(model, torch.randn(3))
    carried = {blob.name for blob in loaded.manifest.inputs if blob.role}
    assert carried == {f"state.{x}" for x in ("line", "window.0", "window.1", "hidden", "step")}
    assert (model.step, model.hidden, result.report.calls) == (0, None, 14)
    for _ in range(2):
        assert_same_over_calls(loaded, copy.deepcopy(model), [3])
        loaded.reset()
    for x in torch.randn(3, 3):
        torch.testing.assert_close(result(x), model(x))


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("line", torch.ones(20, 4))

    def forward(self, x):
        y = x + self.line[0]
        self.line.copy_(torch.cat([self.line[1:], x[None]]))
        return y


@pytest.mark.parametrize("file", ["net.pt", "net.pt2"])
def test_state_in_a_saved_model(file, cli):
    if file == "net.pt":
        torch.jit.script(Delay()).save(file)
    else:
        torch.export.save(torch.export.export(Delay(), (torch.randn(4),)), file)
    assert "a run of 22 calls" in cli("convert", file, "inputshape=[4]", "fp16=0").stdout
    assert json.loads(Path("net.patcher.json").read_text())["format"] == 3
    assert_same_over_calls(patcher.load("net"), Delay(), [4])


class Cell(nn.GRUCell):
    def forward(self, x, h):
        h = super().forward(x, h)
        return {"y": h.sum(1), "h_next": h}


def cell():
    torch.manual_seed(0)
    return (
        Cell(3, 5),
        (torch.randn(2, 3), torch.randn(2, 5)),
        (torch.randn(3, 3), torch.randn(3, 5)),
    )


def test_named_state_starts_as_zeros_of_the_callers_batch(cli):
    cli("convert", f"{__name__}:cell", "--state", "h=h_next", "fp16=0")
    loaded, model, h = patcher.load("cell"), cell()[0], torch.zeros(4, 5)
    for x in torch.randn(6, 4, 3):
        y, h = model(x, h).values()
        assert loaded(x=x.numpy()) == {"y": pytest.approx(y.detach().numpy(), abs=1e-4)}
    with pytest.raises(patcher.UsageError, match="reset"):
        loaded(np.zeros((2, 3)))
    for pair, complaint in (("h=h_nxt", "mean h_next"), ("x=y", "cannot be"), ("h", "takes an")):
        assert complaint in cli("convert", f"{__name__}:cell", "--state", pair, status=2).stderr


def test_state_that_grows_is_refused(refused):
    class History(nn.Module):
        past = torch.zeros(1, 3)

        def forward(self, x):
            self.past = torch.cat([self.past, x])
            return self.past.mean(0)

    assert [finding.code for finding in refused(History(), torch.randn(1, 3))] == ["state"]


def test_noise_is_drawn_by_the_loader(exported, tmp_path):
    def model(x):
        muted = torch.randn_like(x) * 0.0
        return x + 0.5 * torch.randn_like(x) + muted, torch.empty_like(x).uniform_(2, 4)

    loaded, _ = exported(model, torch.randn(1, 40), inputs2=torch.randn(1, 50))
    assert roles(loaded) == ["noise", "noise"]
    normal, uniform = loaded(np.ones((1, 9000))).values()
    assert (normal.mean(), normal.std()) == pytest.approx((1, 0.5), abs=0.03)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((2, 3, 4), abs=0.03)
    seeded = [patcher.load(tmp_path / "m", seed=n)(np.ones((1, 9)))["output.0"] for n in (1, 1, 2)]
    assert [np.array_equal(seeded[0], other) for other in seeded[1:]] == [True, False]


def test_each_assumption_is_guarded_and_names_its_line(exported):
    table = torch.randn(50)

    def model(x, ids, counts):
        x = x / 255 if x.max() > 200 else x
        hashed = (ids * 1103 + 7) % 1000
        return x, hashed, table[counts.cumsum(0)]

    fine = {"x": torch.rand(8), "ids": torch.arange(8) * 9, "counts": torch.arange(8) % 3}
    loaded, result = exported(model, *fine.values())
    assert "check that out5 is 0" in str(result.report)
    fine = {name: x.numpy() for name, x in fine.items()}
    assert len(loaded(**fine)) == 3
    for name, factor, line in (("x", 999, "> 200"), ("ids", 999, "1103"), ("counts", 9, "table")):
        with pytest.raises(patcher.UsageError, match=rf"test_hidden_blobs.py:\d+: .*{line}"):
            loaded(**fine | {name: fine[name] * factor})
    with pytest.raises(patcher.UsageError, match="a branch"):
        result(torch.full([8], 255.0), torch.arange(8), torch.zeros(8).long())


def test_what_can_be_proved_or_checked_at_the_input_needs_no_guard(exported, tmp_path):
    words = nn.Embedding(30, 4)

    def model(ids, mask):
        x = words(ids) if mask.all() else words(ids) * mask[:, None]
        best = x.flatten().topk(3).indices
        return x[best // 4], x[0, best % 4], x.gather(0, x.argmax(0, keepdim=True)), mask.cumsum(0)

    loaded, _ = exported(model, torch.arange(6), torch.tensor([1, 1, 1, 1, 0, 0]))
    assert not roles(loaded)
    assert json.loads((tmp_path / "m.patcher.json").read_text())["format"] == 3
    with pytest.raises(patcher.UsageError, match="from 0 to 29; got 25 to 30"):
        loaded(np.arange(25, 31), np.ones(6))


def test_outputs_with_one_path_get_two_names(exported):
    loaded, _ = exported(lambda x: {"a.b": x + 1, "a": {"b": x * 5}}, torch.randn(4))
    assert {name: x[0] for name, x in loaded(np.ones(4)).items()} == {"a.b": 2, "a.b.2": 5}


def test_a_source_file_is_never_overwritten(cli):
    Path("own.py").write_text(source := "import torch\nnet = torch.nn.ReLU()\n")
    done = cli("convert", "own.py:net", "inputshape=[4]", "ncnnpy=own.py", status=2)
    assert "a source file" in done.stderr
    assert Path("own.py").read_text() == source
