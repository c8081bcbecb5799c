"""The commands `convert`, `run` and `patches`."""

import json
import pickle
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import patcher


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        y = self.conv(x)
        return torch.where(y > 0, y, y.var(1, keepdim=True))


@pytest.fixture
def net(tmp_path):
    model = Net().eval()
    torch.jit.trace(model, torch.randn(1, 3, 8, 8)).save(tmp_path / "net.pt")
    return model


def assert_same(stem, model, *shape):
    x = torch.randn(shape)
    (actual,) = patcher.load(stem)(x).values()
    np.testing.assert_allclose(actual, model(x).detach(), atol=5e-3)


def test_a_torchscript_file_converts_and_is_left_alone(net, command, tmp_path):
    before = (tmp_path / "net.pt").read_bytes()
    done = command("convert", "net.pt", "inputshape=[1,3,8,8]")
    assert (tmp_path / "net.pt").read_bytes() == before
    assert "Running pnnx" in done.stderr
    for words in ("where", "ncnn has no where", "Verified in ncnn", "error ", "net.ncnn.param"):
        assert words in done.stdout
    assert_same(tmp_path / "net", net, 1, 3, 8, 8)


def test_every_argument_of_pnnx(net, cli):
    keys = ["pnnxparam", "pnnxbin", "pnnxpy", "pnnxonnx", "ncnnparam", "ncnnbin", "ncnnpy"]
    settings = "inputshape=[1,3,8,8]f32 inputshape2=[1,3,9,12] fp16=0 optlevel=2 device=gpu"
    files = [f"{key}=files/{key}" for key in keys]
    done = cli("convert", "net.pt", *settings.split(), "moduleop=Net", *files, "-o", "out")
    assert sorted(path.name for path in Path("files").iterdir()) == sorted(keys)
    assert done.stdout.count("argument-ignored") == 2
    assert_same("out/net", net, 1, 3, 20, 7)
    assert runpy.run_path("files/ncnnpy")["test_inference"]().shape == (1, 4, 6, 6)


def test_shapes_come_from_the_trace_or_from_arrays(net, cli):
    cli("convert", "net.pt")
    assert_same("net", net, 1, 3, 8, 8)
    np.save("x.npy", np.random.default_rng(0).normal(size=(1, 3, 5, 6)))
    cli("convert", "net.pt", "input=x.npy")
    assert_same("net", net, 1, 3, 5, 6)


def test_a_pt2_file(net, cli):
    torch.export.save(torch.export.export(net, (torch.randn(1, 3, 8, 8),)), "program.pt2")
    cli("convert", "program.pt2")
    assert_same("program", net, 1, 3, 8, 8)


SOURCE = """
import torch
print("chatter")
module = torch.nn.Softsign()
def build():
    return torch.nn.Embedding(9, 2), torch.tensor([[1, 8]])
class Bad(torch.nn.Module):
    def forward(self, x):
        return x.unique(dim=0)
"""


@pytest.mark.parametrize(
    "words",
    ["models.py:build", "my_models:module inputshape=[1,4]", "models.py:module input=x.npz"],
)
def test_models_from_source_and_json(words, cli):
    for name in ("models.py", "my_models.py"):
        Path(name).write_text(SOURCE)
    np.savez("x.npz", input=np.linspace(-1, 1, 9))
    result = json.loads(cli("convert", *words.split(), "--json").stdout)
    assert result["ok"]
    assert len(result["files"]) == 4
    assert all(Path(file).exists() for file in result["files"])


def test_a_model_with_errors_exits_with_1(cli):
    Path("models.py").write_text(SOURCE)
    done = cli("convert", "models.py:Bad", "inputshape=[4]", status=1)
    assert "models.py:9: error[unsupported-op] aten.unique_dim" in done.stdout
    result = json.loads(
        cli("convert", "models.py:Bad", "inputshape=[4]", "--json", status=1).stdout
    )
    assert (result["ok"], result["findings"][0]["origin"]["line"]) == (False, 9)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("missing.pt", "cannot read missing.pt"),
        ("net.pt inputshape1=[1]", "did you mean inputshape"),
        ("net.pt inputshape=[1,3,8,8]flot", "did you mean float"),
        ("net.pt inputshape=[1,3,8,8] inputshape=[2]", "twice"),
        ("net.pt [1,3,8,8]", "expected key=value"),
        ("net.pt fp16=maybe", "0 or 1"),
        ("net.pt ncnnbin=net.pt", "cannot be both the model"),
        ("net.pt customop=missing.so", "cannot load customop"),
        ("net.pt input=net.pt", "cannot read arrays"),
        ("net.pt --disable wher", "did you mean where"),
        ("models.py", "name the model"),
        ("models.py:biuld", "did you mean build"),
        ("models.py:module", "inputs are unknown"),
        ("no_such_package:model", "No module named"),
    ],
)
def test_a_bad_call_exits_with_2(words, complaint, net, cli):
    Path("models.py").write_text(SOURCE)
    assert complaint in cli("convert", *words.split(), status=2).stderr


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


BAD_FILES = {
    "state_dict": lambda path: torch.save(Net().state_dict(), path),
    "pickled module": lambda path: torch.save(LeavesAMark(), path),
    "checkpoint": lambda path: path.write_bytes(pickle.dumps(LeavesAMark())),
    "safetensors": lambda path: path.write_bytes(b"\x02" + bytes(7) + b"{}"),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "cut off": lambda path: path.write_bytes(Path("net.pt").read_bytes()[:999]),
    "empty": Path.touch,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_file_that_is_no_model_is_named_and_not_run(words, net, cli):
    BAD_FILES[words](Path("file.pt"))
    assert words in cli("convert", "file.pt", "inputshape=[1]", status=2).stderr
    assert not Path("mark").exists()


def test_a_pickle_inside_a_pt2_file_is_not_run(net, cli):
    torch.export.save(torch.export.export(net, (torch.randn(1, 3, 8, 8),)), "good.pt2")
    torch.save(LeavesAMark(), "payload")
    with zipfile.ZipFile("good.pt2") as good, zipfile.ZipFile("bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(
                name, Path("payload").read_bytes() if "sample_inputs" in name else good.read(name)
            )
    assert "torch cannot load" in cli("convert", "bad.pt2", status=2).stderr
    assert not Path("mark").exists()


SCRIPT = """
import sys
import pnnx, torch
from pnnx import export

class Net(torch.nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x, x.var())

if __name__ == "__main__":
    export(Net(), sys.argv[2], torch.randn(1, 9))
    torch.jit.trace(Net(), torch.randn(1, 9)).save("traced.pt")
    pnnx.convert("traced.pt", torch.randn(1, 9))
"""


def test_an_unchanged_script(command, tmp_path):
    (tmp_path / "export.py").write_text(SCRIPT)
    assert command("run", "export.py", "--out", "m.pt").stdout.count("Verified in ncnn") == 3
    for stem in ("m", "traced"):
        assert_same(tmp_path / stem, lambda x: torch.where(x > 0, x, x.var()), 1, 9)


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("pass", 2, "called none of"),
        ("import sys; sys.exit(7)", 7, ""),
        (
            "import torch; torch.jit.trace(lambda x: x.unique(dim=0), torch.ones(2))",
            1,
            "unsupported-op",
        ),
    ],
)
def test_a_script_that_fails(script, status, words, cli):
    Path("script.py").write_text(script)
    assert words in cli("run", "script.py", status=status).output


def test_patches_lists_rules_and_module_patches(cli):
    rows = {row["name"]: row for row in json.loads(cli("patches", "--json").stdout)["patches"]}
    assert (rows["where"]["kind"], rows["dense_experts"]["kind"]) == ("rule", "module patch")
    assert all(row["why"] for row in rows.values())
    assert "masked_fill" in cli("patches").stdout
