"""What scripts for stock torch and pnnx rely on."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pnnx
import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

import patcher
from patcher.torch_private import load_trace, stock_trace


class Pair(nn.Module):
    def forward(self, x, states):
        return {"best": (x + states[0]).argmax(1), "state": states[1].tanh()}

    def halve(self, x):
        return x / 2


def pair():
    return torch.randn(1, 4), [torch.randn(1, 4), torch.randn(1, 3)]


def reloaded(traced):
    return load_trace(io.BytesIO(traced.save_to_buffer()))


def test_a_saved_trace_takes_lists_and_returns_dicts():
    model, inputs = Pair().eval(), pair()
    with patcher.wrapped():
        traced = torch.jit.trace(model, pair(), strict=False)
    torch.testing.assert_close(reloaded(traced)(*inputs), model(*inputs), check_dtype=False)


@pytest.mark.slow
def test_each_method_of_trace_module():
    with patcher.wrapped():
        examples = {"forward": pair(), "halve": torch.randn(2)}
        traced = reloaded(torch.jit.trace_module(Pair().eval(), examples, strict=False))
    assert traced.halve(torch.tensor([2.0, 6.0])).tolist() == [1, 3]
    assert set(traced(*pair())) == {"best", "state"}


def test_a_trace_that_stock_pnnx_converts_keeps_its_other_sizes():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten()).eval(), torch.randn(1, 2, 9, 7)
    with patcher.wrapped():
        traced = torch.jit.trace(model, torch.randn(1, 2, 5, 5))
    torch.testing.assert_close(reloaded(traced)(x), model(x))


def test_the_habits_of_pnnx_export(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Dropout()), torch.randn(1, 2, 9, 7)
    with patcher.wrapped():
        result = pnnx.export(model, str(tmp_path / "m.pt"), torch.randn(1, 2, 5, 5), device="mps")
        assert os.environ["YOLO_AUTOINSTALL"] == "false"
    assert not model.training and "YOLO_AUTOINSTALL" not in os.environ
    assert {"m_pnnx.py", "m.pnnx.param", "m.ncnn.bin"} <= {f.name for f in tmp_path.iterdir()}
    torch.testing.assert_close(result(x), model(x))
    torch.save(result, tmp_path / "whole.pth")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pth", weights_only=False)(x), model(x))


@pytest.mark.slow
def test_a_file_with_a_list_input_and_a_deformable_convolution(cli):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = DeformConv2d(2, 3, 3)

        def forward(self, both):
            return self.conv(*both)

    model, both = Block().eval(), [torch.randn(1, 2, 6, 6), torch.randn(1, 18, 4, 4)]
    stock_trace(model, (both,)).save("net.pt")
    cli("convert", "net.pt", "fp16=0")
    (got,) = patcher.load("net")(*both).values()
    torch.testing.assert_close(torch.from_numpy(got), model(both), atol=1e-4, rtol=0)


def test_an_old_pnnx_is_one_clear_error(tmp_path):
    (tmp_path / "pnnx-20260526.dist-info").mkdir()
    (tmp_path / "pnnx-20260526.dist-info/METADATA").write_text("Name: pnnx\nVersion: 20260526\n")
    model = f"{Path(__file__).parents[3]}/examples/demo.py:classifier"
    command = [sys.executable, "-m", "patcher", "convert", model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "cannot work with pnnx 20260526: pip install --upgrade 'pnnx>=" in done.stderr


@pytest.mark.slow
def test_a_console_that_lacks_the_models_letters(command, tmp_path):
    source = (
        "import torch\nclass Net(torch.nn.Module):\n forward = lambda _, 图: 图.unique(dim=0)\n"
    )
    (tmp_path / "net.py").write_text(source, encoding="utf-8")
    done = command(
        "check", "net.py:Net", "inputshape=[3]", status=1, env={"PYTHONIOENCODING": "cp1252"}
    )
    assert "error[unsupported-op]" in done.stdout and "Traceback" not in done.stderr
