"""Large weights bypass pnnx, and the net is the one that pnnx makes with them."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher
from patcher.net.net import Net
from patcher.toolchain import converting


def trained_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_(), norm.bias.data.normal_()
    norm.weight.data[0] = 0
    return norm


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), trained_norm(64), nn.ReLU())
        self.padded = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(64, 64, 3, 2))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(64, 512, 1), nn.Flatten())
        self.head, self.along = nn.Linear(512, 64), nn.Conv1d(64, 128, 5)

    def forward(self, x):
        x = self.padded(x + self.first(x))
        return self.head(self.gate(x)), self.along(x.flatten(2))


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 192)
        self.q, self.k, self.v, self.out, self.up, self.gate = (
            nn.Linear(192, 192) for _ in range(6)
        )

    def forward(self, ids):
        x = self.table(ids)
        heads = (f(x).view(1, -1, 3, 64).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return F.linear(x + self.up(x) * self.gate(x).sigmoid(), self.table.weight)


CASES = {
    "pictures": (Pictures, lambda n: torch.randn(1, 64, n, n)),
    "rows": (lambda: nn.Linear(256, 256), lambda n: torch.randn(1, n, 256)),
    "texts": (Texts, lambda n: torch.randint(200, (1, n))),
}


def layers_of(stem):
    """Each layer with all that it reads, whatever the names and the order."""
    origins, found = {}, Counter()
    for x in Net.read(stem.with_suffix(".ncnn.param"), stem.with_suffix(".ncnn.bin")):
        read = tuple(origins[blob] for blob in x.inputs)
        own = x.kind, *sorted(x.settings.items()), *(w.values.tobytes() for w in x.weights)
        found[key := hash((own, read, len(x.outputs)))] += 1
        origins |= {
            blob: read[0] if x.kind == "Split" else (key, n) for n, blob in enumerate(x.outputs)
        }
    return found


@pytest.fixture
def given_to_pnnx(monkeypatch):
    """The size of each trace that pnnx reads."""
    sizes, run = [], converting.running_pnnx

    def watched(folder, shown, wanted, timeout, trace=converting.TRACE):
        sizes.append((folder / trace).stat().st_size)
        return run(folder, shown, wanted, timeout, trace)

    monkeypatch.setattr(converting, "running_pnnx", watched)
    return sizes


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_net_is_the_same(name, is_dynamic, given_to_pnnx, tmp_path):
    (build, draw), side_file = CASES[name], {"pnnxparam": tmp_path / "whole.pnnx.param"}
    model, inputs = build().eval(), {"inputs": draw(8), "inputs2": draw(12) if is_dynamic else None}
    patcher.export(model, tmp_path / "narrow.pt", **inputs, fp16=False)
    patcher.export(model, tmp_path / "whole.pt", **inputs, fp16=False, **side_file)
    narrow, whole = given_to_pnnx
    assert narrow < 0.7 * whole
    assert layers_of(tmp_path / "narrow") == layers_of(tmp_path / "whole")


def test_the_users_trace_has_every_weight(tmp_path):
    model, x = nn.Linear(256, 256).eval(), torch.randn(3, 256)
    patcher.export(model, tmp_path / "m.pt", x)
    torch.testing.assert_close(torch.jit.load(tmp_path / "m.pt")(x), model(x))


def test_pnnx_gets_the_weights_if_it_loses_a_layer(given_to_pnnx, converts):
    """A batch norm with no gain at all leaves nothing to know the layer by."""
    model = nn.Sequential(nn.Conv2d(64, 64, 3), trained_norm(64))
    model[1].weight.data.zero_()
    converts(model.eval(), torch.randn(1, 64, 8, 8))
    narrow, whole = given_to_pnnx
    assert narrow < whole
