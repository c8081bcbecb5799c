"""The public functions, called as their counterparts in pnnx and torch are."""

import copy
import inspect
import json
import random
import runpy
import subprocess
from collections import namedtuple
from dataclasses import dataclass

import judge
import numpy as np
import pnnx
import pytest
import torch
from torch import nn

import patcher


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(6, 4), nn.BatchNorm1d(5), nn.Dropout()

    def forward(self, x, mask, scale=1.0):
        y = self.drop(self.norm(self.linear(x))) * scale
        return torch.where(mask[..., None] > 0, y, y.var())


def example():
    return torch.randn(1, 5, 6), torch.tensor([[1, 1, 1, 0, 0]])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("ours", "theirs"), [(patcher.export, pnnx.export), (patcher.trace, torch.jit.trace)]
)
def test_the_arguments_are_those_of_the_original(ours, theirs):
    original = list(inspect.signature(theirs).parameters)
    assert list(inspect.signature(ours).parameters)[: len(original)] == original


def test_export_writes_pnnx_names_and_returns_a_model(tmp_path):
    model, folder = Net().eval(), tmp_path / "new folder" / "模型"
    result = patcher.export(model, folder / "my-net.pt", example())
    suffixes = ".ncnn.bin", ".ncnn.param", ".patcher.json", "_ncnn.py"
    assert names_in(folder) == ["my-net.pt", *(f"my_net{suffix}" for suffix in suffixes)]
    inputs = example()
    torch.testing.assert_close(result(*inputs), model(*inputs))
    assert "where" in str(result.report)
    assert 0 < result.report.errors[0].error < result.report.errors[0].tolerance
    script = runpy.run_path(str(folder / "my_net_ncnn.py"))
    assert script["test_inference"]().shape == (1, 5, 4)


def test_side_files_are_kept_only_when_named(tmp_path):
    patcher.export(Net(), tmp_path / "m.pt", example(), pnnxparam=tmp_path / "graph.param")
    assert [name for name in names_in(tmp_path) if "pnnx" in name or "graph" in name] == [
        "graph.param"
    ]


def test_shapes_in_place_of_inputs(tmp_path):
    shapes = {"input_shapes": [[1, 5, 6], [1, 5]], "input_types": ["f32", "i64"]}
    patcher.export(Net(), tmp_path / "m.pt", **shapes)
    assert patcher.load(tmp_path / "m")(*example())["output"].shape == (1, 5, 4)


Pair = namedtuple("Pair", "low high")


@dataclass
class Result:
    pair: Pair
    extras: dict
    nothing: None = None


def test_keywords_and_nested_results_keep_their_names(tmp_path):
    def model(*, batch, power=1):
        x = batch["x"] ** power
        return Result(Pair(x.amin(1), x.argmax(1)), {"more": [x > batch["y"]]})

    inputs = {"power": 3, "batch": {"x": torch.randn(2, 5), "y": torch.randn(5)}}
    result = patcher.export(model, tmp_path / "m.pt", inputs)
    assert torch.equal(result(**inputs).pair.high, model(**inputs).pair.high)
    arrays = {f"batch.{key}": value.numpy() for key, value in inputs["batch"].items()}
    outputs = patcher.load(tmp_path / "m")(**arrays)
    assert {name: x.dtype.name for name, x in outputs.items()} == {
        "pair.low": "float32",
        "pair.high": "int64",
        "extras.more.0": "bool",
    }


def test_stock_pnnx_converts_a_trace(tmp_path):
    model, inputs = Net().eval(), example()
    with pytest.warns(UserWarning, match=r"inputshape=\[1,5,6\]f32,\[1,5\]f32"):
        traced = patcher.trace(model, inputs)
    torch.testing.assert_close(traced(*inputs), model(*inputs))
    traced.save(tmp_path / "m.pt")
    subprocess.run([pnnx.EXEC_PATH, "m.pt", "fp16=0"], cwd=tmp_path, check=True)
    fresh = example()
    judge.compare(judge.reference(model, fresh), judge.run_ncnn(tmp_path / "m", fresh, 1))


def test_wrapped_replaces_both_names_and_restores_them():
    before = torch.jit.trace, pnnx.export, pnnx.convert
    with pytest.raises(KeyError), patcher.wrapped():
        replaced = torch.jit.trace, pnnx.export, pnnx.convert
        assert all(function.__module__.startswith("patcher.") for function in replaced)
        traced = torch.jit.trace(lambda x: x.var(0), torch.randn(3, 4))
        raise KeyError
    assert "aten::var" not in str(traced.inlined_graph)
    assert (torch.jit.trace, pnnx.export, pnnx.convert) == before


def test_patch_gives_a_module_for_other_exporters():
    model, inputs = Net().eval(), example()
    patched = patcher.patch(model, inputs)
    program = torch.export.export(patched, inputs)
    assert "where" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))
    with pytest.raises(patcher.UsageError, match="must have the shape"):
        patched(torch.randn(2, 5, 6), inputs[1])


def test_check_returns_findings_and_runs_no_pnnx(monkeypatch):
    monkeypatch.setattr(pnnx, "EXEC_PATH", "missing")
    assert patcher.check(Net().eval(), example()) == []
    (finding,) = patcher.check(lambda x: x.igamma(x), torch.rand(4))
    assert finding.code == "unsupported-op"


class Restless(Net):
    """Changes all that it can reach, and may then turn out not to convert."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.log = fails, []
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, mask):
        self.calls += 1
        self.log.append(random.random() + np.random.rand() + torch.rand(1))
        self.cache = x.mul_(2)
        y = super().forward(x, mask)
        return y.abs().igamma(y.abs()) if self.fails else y


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails, tmp_path):
    model, inputs = Restless(fails), example()
    model.linear.eval()
    state, given = copy.deepcopy(model.state_dict()), copy.deepcopy(inputs)
    seeds = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    try:
        findings = patcher.export(model, tmp_path / "m.pt", inputs).report.findings
    except patcher.ExportError as error:
        findings = error.findings
    assert {f.code for f in findings} == {"training-mode", *["unsupported-op"] * fails}
    torch.testing.assert_close((model.state_dict(), inputs), (state, given), rtol=0, atol=0)
    assert (model.training, model.linear.training, model.log) == (True, False, [])
    assert not hasattr(model, "cache")
    assert torch.equal(torch.get_rng_state(), seeds[0])
    assert random.getstate() == seeds[1]
    assert np.array_equal(np.random.get_state()[1], seeds[2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_models_become_float32(dtype, tmp_path):
    model = nn.Linear(6, 4).to(dtype)
    patcher.export(model, tmp_path / "m.pt", torch.randn(1, 6, dtype=dtype))
    assert model.weight.dtype == dtype
    assert json.loads((tmp_path / "m.patcher.json").read_text())["inputs"][0]["dtype"] == "float32"


@pytest.mark.parametrize(
    "cast", [lambda x: x.half(), lambda x: x.to(torch.half), lambda x: x.to(dtype=torch.half)]
)
def test_a_half_model_may_cast_its_own_input(cast, tmp_path):
    class HalfInside(nn.Linear):
        def forward(self, x):
            return super().forward(cast(x)).float()

    model, x = HalfInside(6, 4).half(), torch.randn(1, 6)
    patcher.export(model, tmp_path / "m.pt", x)
    got = torch.from_numpy(patcher.load(tmp_path / "m")(x)["output"])
    torch.testing.assert_close(got, model(x), atol=5e-3, rtol=0)


X = torch.zeros(2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": Net}, "not the class Net"),
        ({"model": {"weight": X}}, "not dict"),
        ({"inputs": None}, "inputs are unknown"),
        ({"inputs": np.zeros(2)}, "hold no tensor"),
        ({"inputs": (X, X)}, "do not fit"),
        ({"inputs": X[:0]}, "is empty"),
        ({"inputs2": X[None]}, "only sizes may differ"),
        ({"ptpath": ""}, "must be a file name"),
        ({"tolerance": -1}, "not negative"),
        ({"disable": "wher"}, "did you mean where"),
        ({"ncnnparam": "same", "ncnnbin": "same"}, "cannot be both"),
    ],
)
def test_a_bad_call_says_what_is_wrong(arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(patcher.UsageError, match=complaint):
        patcher.export(**{"model": nn.ReLU(), "ptpath": "m.pt", "inputs": X, **arguments})
    assert not names_in(tmp_path)
