"""Both runtimes widen int4 to 8 bits, and stock ncnn still runs the files as they are."""

import judge
import numpy as np
import pytest
import torch
from arm_runs import needs_arm, on_arm
from torch import nn

import patcher
from patcher.precision.quantize.rounding import two_to_a_byte
from patcher.runtime.widening import widened_layers, widened_weights


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Its odd sizes leave half a byte after each row, and padding after each matrix."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(65, 47), nn.Tanh(), nn.Linear(47, 64), nn.Linear(64, 33))
    stem, x = tmp_path_factory.mktemp("int4") / "m", torch.randn(1, 5, 65)
    patcher.export(model.eval(), f"{stem}.pt", x, quantize="int4", max_loss=8)
    assert [sizes for _, *sizes in patcher.load(stem).manifest.widened] == [
        [47, 65], [64, 47], [33, 64],
    ]  # fmt: skip
    return stem, torch.randn(1, 5, 65)


def test_every_level_keeps_its_value(tmp_path):
    whole = (np.arange(21, dtype=np.int8) % 16 - 8).reshape(3, 7)
    (path := tmp_path / "m.bin").write_bytes(b"head" + two_to_a_byte(whole).tobytes() + b"tail")
    assert widened_weights(path, [[4, 3, 7]]) == b"head" + whole.tobytes() + b"\0\0\0tail"
    others = b"Convolution c 1 1 a b 18=400.0\nGemm g 1 1 b c 18=2\n"
    assert widened_layers(others + b"Gemm h 1 1 c d 18=400 31=1\n") == (
        others + b"Gemm h 1 1 c d 18=800 31=1\n"
    )


def test_only_the_rounding_of_the_inputs_parts_it_from_stock_ncnn(narrow):
    stem, x = narrow
    (stock,), (got,) = judge.run_ncnn(stem, (x,), 1), patcher.load(stem)(x).values()
    assert 0 < np.linalg.norm(got - stock.reshape(got.shape)) < 0.02 * np.linalg.norm(got)


@needs_arm
def test_on_arm(narrow):
    stem, x = narrow
    (wanted,), (got,) = patcher.load(stem)(x).values(), on_arm(stem, x)
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.cpp
@pytest.mark.parametrize("in_memory", [[], ["m.ncnn.param", "m.ncnn.bin"]])
def test_in_cpp(cpp, narrow, in_memory):
    stem, x = narrow
    cpp.assert_as_python(stem, [[x.numpy()]], in_memory=in_memory)
