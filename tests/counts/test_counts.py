"""Results whose sizes follow values equal PyTorch's, empty ones too."""

import numpy as np
import pytest
import torch
from case import Fn
from torch import nn
from torch.nn.utils import rnn
from torchvision import ops

import patcher

slow = pytest.mark.slow


def assert_same(loaded, model, *inputs):
    wanted = model(*inputs)
    wanted = wanted if isinstance(wanted, tuple) else (wanted,)
    for got, each in zip(loaded(*inputs).values(), wanted, strict=True):
        assert got.shape == each.shape
        np.testing.assert_allclose(got, each.detach(), atol=1e-4)


@pytest.fixture
def exported(tmp_path):
    def export(model, *inputs, **options):
        model = model.eval() if isinstance(model, nn.Module) else Fn(model)
        patcher.export(model, tmp_path / "m.pt", inputs, fp16=False, **options)
        return patcher.load(tmp_path / "m")

    return export


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].cumsum(0)
    return y


def suppressed(x):
    boxes = torch.cat([x[:, :2], x[:, :2] + 2], 1)[x[:, 2] > 0]
    return ops.batched_nms(boxes, x[x[:, 2] > 0, 2], (boxes[:, 0] > 0).long(), 0.2)


SELECTIONS = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "rows": lambda x: (x[x[:, 0] > 0].softmax(0), x.masked_select(x > 0).sum()),
    "joined": lambda x: torch.cat([x[x > 1], x[0], x[x > 0].flip(0)]),
    "assigned": assigned,
    "repeated": lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, 0),
    "suppressed": suppressed,
}


@pytest.mark.parametrize(
    "name", ["rows", *(pytest.param(n, marks=slow) for n in SELECTIONS if n != "rows")]
)
def test_a_selection(name, exported):
    loaded = exported(SELECTIONS[name], torch.randn(9, 3))
    for x in (torch.randn(9, 3), torch.rand(9, 3) + 0.1, -torch.rand(9, 3)):
        assert_same(loaded, SELECTIONS[name], x)


def test_more_than_the_bound_is_refused_by_the_loader(exported):
    def stretch(x, counts):
        return x.repeat_interleave(counts, 0)

    x = torch.randn(4, 2)
    loaded = exported(stretch, x, torch.tensor([1, 0, 3, 2]), max_count=20)
    assert_same(loaded, stretch, x, torch.tensor([5, 5, 5, 5]))
    with pytest.raises(patcher.UsageError, match="within 20, which max_count sets"):
        loaded(x, [5, 5, 5, 6])


def test_in_one_graph_an_operator_that_would_mix_in_the_padding_is_refused(refused):
    (finding,) = refused(lambda x: x[x > 0].roll(1, 0), torch.randn(9), max_count=9)
    assert (finding.code, finding.message.split()[0]) == ("unsupported-op", "aten.roll")


@slow
def test_packed_sequences(exported):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

        def forward(self, x, lengths):
            y, (last, _) = self.lstm(rnn.pack_padded_sequence(x, lengths, True, False))
            return rnn.pad_packed_sequence(y, True, total_length=6)[0], last

    model, x = Tagger(), torch.randn(2, 6, 3)
    assert_same(exported(model, x, torch.tensor([6, 3])), model, x, torch.tensor([1, 5]))


def test_an_assumption_of_the_models_own(exported):
    def root(x):
        patcher.assume(x > -50, "no value is far below zero")
        return (x + 50).sqrt()

    with pytest.raises(patcher.UsageError, match="assume that no value is far below zero"):
        exported(root, torch.randn(3))([0, -60, 0])


def test_a_model_is_cut_short(exported):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(True), nn.Linear(4, 2)), torch.randn(5, 3)
    assert_same(exported(model, x, until=["0", "1"]), lambda x: (model[0](x), model[:2](x)), x)
    with pytest.raises(patcher.UsageError, match="no submodule 'head'"):
        exported(model, x, until="head")


def test_boxes_of_one_block_suppress_those_of_the_next(tmp_path):
    def keep(corners, scores):
        return ops.nms(torch.cat([corners, corners + 9], 1), scores, 0.3)

    def draw():
        return torch.randint(150, (601, 2)).float(), torch.randperm(601).float()

    patcher.export(keep, tmp_path / "m.pt", draw(), fp16=False)
    inputs = draw()
    (kept,) = patcher.load(tmp_path / "m")(*inputs).values()
    assert 100 < len(kept) < 500
    assert kept.tolist() == keep(*inputs).tolist()
