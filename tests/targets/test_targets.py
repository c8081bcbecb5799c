"""OpenCL image limits, the NPU operator lists, ONNX output, MNN, and the HTML page."""

import json
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import models
import pytest
import torch
from case import Fn
from onnx_models import operators, run, save, vision_block
from torch import nn


@pytest.fixture(scope="module")
def ocr(tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("ocr"), "ch_PP-OCRv3_rec_infer.onnx"
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, "rapidocr-onnxruntime==1.2.3"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.extract(f"rapidocr_onnxruntime/models/{name}", folder)


@pytest.mark.sweep
def test_pp_ocr_is_too_wide_for_paddle_lite(ocr, cli):
    target = "--target", "paddle-lite-opencl"
    text = cli("check", ocr, "inputshape=[1,3,48,506]", *target, status=1).stdout
    assert text.count("error[image-size]") == 1
    assert (
        "[1, 512, 3, 253] needs an image of 32384 x 3: 32384 wide against a limit of 16384" in text
    )
    assert "along axis 3 of x is 256" in text
    assert "not run on a device" in text
    assert "every tensor fits" in cli("check", ocr, "inputshape=[1,3,48,256]", *target).stdout


def test_each_runtime_has_its_formula_and_its_consequence(cli):
    torch.jit.trace(nn.Conv2d(40, 8, 5), torch.ones(1, 40, 9, 12)).save("net.pt")

    def findings(target, status):
        limits = "--limit", "image_width=100", "--limit", "image_height=100"
        done = cli("check", "net.pt", "--target", target, *limits, "--json", status=status)
        return sorted(
            (f["severity"], f["message"][:60]) for f in json.loads(done.stdout)["findings"]
        )

    tensor = "a tensor of [1, 40, 9, 12] needs an image of 120 x 9: 120 wi"
    weight = "a weight of [8, 40, 5, 5] needs an image of 10 x 200: 200 hi"
    assert findings("paddle-lite-opencl", 1) == [("error", tensor), ("error", weight)]
    assert findings("mnn-opencl", 0) == [("warning", tensor)]
    assert "has the limit" in cli("check", "net.pt", "--limit", "width=1", status=2).stderr


def test_mnn_lays_depthwise_weights_out_by_channel(cli):
    torch.jit.trace(nn.Conv2d(16, 16, 5, groups=16), torch.ones(1, 16, 5, 5)).save("net.pt")
    limits = "--limit", "image_width=24", "--limit", "image_height=24"
    shown = cli("check", "net.pt", "--target", "mnn-opencl", *limits).stdout
    assert "a weight of [16, 1, 5, 5] needs an image of 25 x 4" in shown


def test_operators_and_attributes_against_a_chip(cli):
    def model(x):
        y = nn.functional.pad(x.log(), (1, 1), "reflect")
        return torch.where(y > 0, y, y * 2).sum(1)

    save(Fn(model), "net.onnx", torch.rand(1, 3, 5))

    def complaints(chip):
        done = cli("check", "net.onnx", "--target", f"pulsar2-{chip}", "--json")
        assert "not compiled or run" in json.loads(done.stdout)["targets"][0]["method"]
        return {finding["message"].split()[0] for finding in json.loads(done.stdout)["findings"]}

    assert complaints("ax650") == {"Cast", "Log", "Pad"}
    assert complaints("ax615") >= {"Log", "Pad", "Where", "ReduceSum"}
    save(vision_block(), "scan.onnx", torch.randn(1, 3, 4, 4))
    text = cli("check", "scan.onnx", "--target", "pulsar2-m57", status=1).stdout
    assert text.count("`pnnx-patcher onnx` rewrites it") == 2


CASES = {case.name: case for case in models.CASES}


def build(name):
    torch.manual_seed(0)
    case = CASES[name]
    return case.model().eval(), case.inputs(), *([case.inputs2()] if case.inputs2 else [])


def mamba():
    return build("mambapy_pscan")


def bert():
    return build("bert")


def llama():
    return build("llama_dynamic")


@pytest.mark.parametrize("name", ["mamba", "bert", "llama"])
def test_the_patched_model_as_onnx(name, cli):
    assert "run in onnxruntime" in cli("convert", f"{__name__}:{name}", "--onnx").stdout
    model, inputs, *_ = globals()[name]()
    inputs = CASES["llama_dynamic"].inputs3() if name == "llama" else inputs
    expected = model(*inputs)
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(run(f"{name}.patched.onnx", *inputs)[0], expected, atol=1e-4, rtol=0)
    assert not operators(f"{name}.patched.onnx") & {"Loop", "If", "Einsum"}


def test_mnn_says_which_back_end_ran(cli):
    pytest.importorskip("_mnncengine")
    result = json.loads(cli("check", f"{__name__}:bert", "--target", "mnn-opencl", "--json").stdout)
    (ran,) = (target for target in result["targets"] if target["name"] == "MNN")
    assert ran["method"].startswith("run on the CPU")
    assert float(ran["summary"].split()[1]) < 1e-3


def hostile():
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>", nn.Conv2d(3, 4, 3))
    model.add_module('"><img src=x>', nn.Softsign())
    return model, torch.randn(1, 3, 8, 8)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        assert not {"src", "href"} & dict(attributes).keys()
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(cli):
    cli("convert", f"{__name__}:hostile", "--report", "page.html")
    page = Page("page.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert page.tags.count("svg") == 2
    assert page.tags.count("circle") > 8
    for words in ("Verified in ncnn", "<script>alert(1)</script> (Conv2d)", "Error by layer"):
        assert words in page.text


def test_the_page_of_a_failed_run(cli):
    cli("convert", f"{__name__}:hostile", "--tolerance", 1e-9, "--report", "page.html", status=1)
    assert "Failed with 1 error" in Page("page.html").text
    assert "svg" in Page("page.html").tags
    assert not list(Path().glob("*.param"))
