"""Linear layers that read one blob become one before they are quantised."""

import pytest
import torch
from generators import exported, llama
from torch import nn

import patcher


class Branches(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList(nn.Linear(32, n, bias=i != 1) for i, n in enumerate(widths))

    def forward(self, ids):
        x = self.embed(ids)
        return [layer(x).tanh() for layer in self.layers]


def products_in(folder):
    return (folder / "m.ncnn.param").read_text().count("\nGemm ")


@pytest.mark.parametrize(("widths", "count"), [((32, 12, 9), 1), ((64, 4), 2), ((8,) * 4, 4)])
def test_siblings_are_joined(widths, count, tmp_path):
    model, (*examples, other) = (
        Branches(widths).eval(),
        (torch.randint(50, (1, n)) for n in (8, 5, 3)),
    )
    patcher.export(model, tmp_path / "m.pt", *examples, quantize="int8")
    assert products_in(tmp_path) == count
    results = patcher.load(tmp_path / "m")(other).values()
    for wanted, found in zip(model(other), results, strict=True):
        assert abs(wanted.detach().numpy() - found).max() < 0.03


@pytest.mark.slow
def test_a_decoders_block_has_four_products(tmp_path):
    loaded, _ = exported(model := llama(), tmp_path, quantize="int8", max_loss=5)
    (modules,) = loaded.manifest.modules.values()
    joined = [x.rpartition(".")[2] for name, x in modules.items() if name.endswith("_joined")]
    assert joined == ["self_attn", "mlp"] * model.config.num_hidden_layers
    assert products_in(tmp_path) == 4 * model.config.num_hidden_layers + 1
