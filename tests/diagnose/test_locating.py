"""A mismatch is traced to its stage, its layer, its module and its line."""

import copy
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from torch import nn

import patcher
from patcher.pipeline.verify import verify_files
from patcher.sources.options import Options
from patcher.sources.subject import Subject


class Power(nn.Module):
    def forward(self, x):
        return x.pow(5)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Power(), nn.Conv2d(4, 2, 3))
    return model.eval(), torch.randn(1, 3, 8, 8)


def test_files_from_stock_pnnx_and_the_script_that_shows_their_fault(stock, cli):
    stem = stock(*network())
    words = "verify", f"{__name__}:network", "--ncnn", f"{stem}.ncnn.param", "--json"
    (finding,) = json.loads(cli(*words, status=1).stdout)["findings"]
    assert (finding["stage"], finding["origin"]["module"]) == ("ncnn", "1")
    assert finding["origin"]["line"] == Power.forward.__code__.co_firstlineno + 1
    assert re.search(r"pow_\d+ \(BinaryOp\) is the first .* \S+e-0\d before it", finding["why"])

    script = Path(finding["next"].rpartition(" ")[2]) / "reproduce.py"
    assert "patcher" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("of its scale")) == (1, 2)


def plain():
    model, x = network()
    del model[1]
    return model, x


def test_right_files_pass_even_without_their_script(stock, cli):
    stem = stock(*plain())
    Path(f"{stem}_ncnn.py").unlink()
    done = cli("verify", f"{__name__}:plain", "--ncnn", f"{stem}.ncnn.param")
    assert "Verified in ncnn" in done.stdout
    assert "on one thread and on several" in done.stdout
    Path(f"{stem}.ncnn.bin").unlink()
    assert (
        "missing"
        in cli("verify", f"{__name__}:plain", "--ncnn", f"{stem}.ncnn.param", status=2).stderr
    )


def failure(model, inputs, stem):
    with pytest.raises(patcher.ExportError) as caught:
        verify_files(Subject(model, inputs), Path(f"{stem}.ncnn.param"), Options())
    return next(finding for finding in caught.value.findings if finding.is_error)


def differs_when_traced(x):
    return x.relu() if torch.jit.is_tracing() else x.tanh()


@pytest.mark.parametrize(
    ("function", "stage"),
    [
        (differs_when_traced, "TorchScript"),
        (lambda x: torch.nn.functional.softplus(x * 200), "ncnn"),
        (lambda x: x.var(1), "pnnx"),
    ],
)
def test_the_stage(function, stage, stock):
    x = torch.randn(1, 5, 7)
    assert failure(function, x, stock(function, x)).stage == stage


@pytest.mark.parametrize("kind", ["rule", "module patch"])
def test_a_wrong_patch_is_located(kind, refused, own_patches):
    if kind == "rule":
        patcher.rule("aten::pow", why="test")(lambda x, n: x * x)
    else:
        patcher.module_patch(f"{__name__}:Power.forward", why="test")(lambda self, x: x * x)
    (finding,) = refused(*network())
    assert (finding.stage, finding.origin.place) == ("patch", "1 (Power)")


NAMES = "bert gpt2 llama t5 mambapy_pscan convnext_v2 vit segformer whisper hifigan"


@pytest.mark.sweep
def test_a_fault_planted_at_a_random_layer(tmp_path):
    rng, cases, named = random.Random(0), {case.name: case for case in models.CASES}, {}
    for name in NAMES.split():
        model, inputs = cases[name].model().eval(), cases[name].inputs()
        faulty, used = copy.deepcopy(model), []
        for path, module in faulty.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter) and "Batch" not in str(
                module
            ):
                module.register_forward_hook(lambda *_, path=path, used=used: used.append(path))
        faulty(*inputs)
        path = rng.choice(
            [path for path in used if not path.endswith(("wte", "lm_head", "shared"))]
        )
        weight = faulty.get_submodule(path).weight
        faulty.get_submodule(path).weight = nn.Parameter(
            weight * (1 + 0.3 * torch.randn_like(weight))
        )
        patcher.export(faulty, tmp_path / "m.pt", inputs, fp16=False)
        named[name, path] = failure(model, inputs, tmp_path / "m").origin.module
    wrong = [(path, found) for (_, path), found in named.items() if path != found]
    assert all(found and path.startswith(f"{found}.") for path, found in wrong)
    print(f"{len(named) - len(wrong)} of {len(named)}; missed: {wrong}")
    assert len(wrong) <= len(named) // 10


UNSTEADY = """
import itertools, ncnn
turns, stock_input = itertools.count(), ncnn.Extractor.input

def drifting_input(extractor, name, mat):
    mat.numpy()[0, 0] += {drift} * next(turns)
    return stock_input(extractor, name, mat)

ncnn.Extractor.input = drifting_input
"""


@pytest.mark.parametrize(("drift", "severity"), [(1e-5, "warning"), (1e-3, "error")])
def test_a_runner_that_is_made_unstable_is_caught(drift, severity, stock, tmp_path, monkeypatch):
    stem = stock(*plain())
    (tmp_path / "sitecustomize.py").write_text(UNSTEADY.format(drift=drift))
    monkeypatch.syspath_prepend(tmp_path)
    options = Options(repeat=40)
    try:
        findings = verify_files(Subject(*plain()), Path(f"{stem}.ncnn.param"), options).findings
    except patcher.ExportError as error:
        findings = error.findings
    assert [(f.code, f.severity, f.layer) for f in findings] == [("unstable", severity, "in0")] * 2
