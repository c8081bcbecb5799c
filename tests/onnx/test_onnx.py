"""The `onnx` command, and ONNX files on their way to ncnn."""

from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from case import Fn
from onnx_models import CustomScan, operators, run, save, vision_block
from rule_cases import fixed
from torch import nn

import patcher

pytestmark = pytest.mark.slow

NOT_FOR_NPUS = {"SelectiveScan", "Einsum", "Loop", "Scan", "If"}


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.fixture
def block(tmp_path):
    model = vision_block()
    save(model, tmp_path / "in.onnx", torch.randn(1, 3, 7, 9))
    return model


@pytest.mark.parametrize(
    "words", ["", "--scan-method pairwise", "--scan-method log --chunk-size 3"]
)
def test_scans_and_einsums_become_operators_of_the_ax650(words, block, cli):
    before, x = Path("in.onnx").read_bytes(), torch.randn(1, 3, 7, 9)
    done = cli("onnx", "in.onnx", "out.onnx", "--target", "pulsar2-ax650", *words.split())
    assert "Verified in onnxruntime" in done.stdout
    assert Path("in.onnx").read_bytes() == before
    onnx.checker.check_model("out.onnx", full_check=True)
    added = operators("out.onnx") - operators("in.onnx")
    assert added <= {"Exp", "MatMul", "Pad", "ReduceSum", "Softplus", "Split"}
    assert not NOT_FOR_NPUS & operators("out.onnx")
    assert_close(run("out.onnx", x)[0], block(x))


@pytest.mark.parametrize("name", ["in", "out"])
def test_both_files_go_on_to_ncnn(name, block, cli):
    cli("onnx", "in.onnx", "out.onnx")
    cli("convert", f"{name}.onnx", "fp16=0")
    x = torch.randn(1, 3, 7, 9)
    assert_close(torch.tensor(*patcher.load(name)(x0=x).values()), block(x))


@pytest.mark.parametrize(("opset", "skip", "bias", "softplus"), [(11, 0, 0, 0), (20, 0, 1, 1)])
def test_optional_operands_and_a_dynamic_length(opset, skip, bias, softplus, cli):
    def model(x):
        u, delta, B, C = x.split([6, 6 if bias else 2, 3, 3], 1)
        optional = fixed(6) if skip else None, fixed(6) if bias else None
        return CustomScan.apply(u, delta.abs(), -fixed(6, 3).abs(), B, C, *optional, softplus)

    width = 18 if bias else 14
    save(Fn(model), "in.onnx", torch.randn(2, width, 5), opset=opset, dynamic={0: "b", 2: "n"})
    assert "fail beyond a length of 4079" in cli("onnx", "in.onnx", "out.onnx").stdout
    for x in (torch.randn(1, width, 1), torch.randn(5, width, 333)):
        assert_close(run("out.onnx", x)[0], model(x))
    run("out.onnx", torch.randn(1, width, 4079))
    with pytest.raises(Exception, match="scan_is_longer_than_4079"):
        run("out.onnx", torch.randn(1, width, 4080))
    cli("onnx", "in.onnx", "fixed.onnx", f"inputshape=[1,{width},37]")
    assert "Shape" not in operators("fixed.onnx")


EQUATIONS = {
    "bkdl,kcd->bkcl": [(2, 4, 5, 7), (4, 3, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
    "i,j->ji": [(3,), (4,)],
    "i,i->": [(3,), (3,)],
    "iij,jk->ki": [(3, 3, 4), (4, 2)],
    "abc,de->eb": [(2, 3, 4), (5, 2)],
    "bij,bjk->ik": [(1, 3, 4), (5, 4, 2)],
    "ij,jk,kl->il": [(2, 3), (3, 4), (4, 5)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_any_einsum(dtype, cli):
    inputs = [(torch.randn(s) * 3).to(dtype) for shapes in EQUATIONS.values() for s in shapes]

    def model(*tensors):
        rest = iter(tensors)
        return tuple(torch.einsum(e, *(next(rest) for _ in s)) for e, s in EQUATIONS.items())

    save(Fn(model), "in.onnx", *inputs)
    cli("onnx", "in.onnx", "out.onnx")
    assert "Einsum" not in operators("out.onnx")
    torch.testing.assert_close(run("out.onnx", *inputs), list(model(*inputs)), atol=1e-4, rtol=1e-5)


def test_stubbed_scans_are_marked(block, cli):
    assert "for timing only" in cli("onnx", "in.onnx", "out.onnx", "--stub-scan").stdout
    assert "for timing only" in str(onnx.load("out.onnx").metadata_props)
    assert "Softplus" not in operators("out.onnx")


def test_the_log_form_is_refused_where_it_would_overflow(block, cli):
    words = "onnx", "in.onnx", "out.onnx", "--scan-method", "log", "--chunk-size", "63"
    assert "would overflow" in cli(*words, status=1).stdout
    assert not Path("out.onnx").exists()


def test_external_data(block, cli):
    external = {"save_as_external_data": True, "location": "in.data", "size_threshold": 200}
    onnx.save(onnx.load("in.onnx"), "in.onnx", **external)
    assert "would overwrite" in cli("onnx", "in.onnx", "in.data", status=2).stderr
    assert "out.onnx.data" in cli("onnx", "in.onnx", "new/out.onnx").stdout
    Path("in.data").unlink()
    x = torch.randn(1, 3, 7, 9)
    assert_close(run("new/out.onnx", x)[0], block(x))
    assert "in.data" in cli("onnx", "in.onnx", "out.onnx", status=2).stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("in.onnx ./in.onnx", "would overwrite"),
        ("missing.onnx out.onnx", "cannot read"),
        ("cut.onnx out.onnx", "not a whole ONNX model"),
        ("in.onnx out.onnx --scan-method fast", "one of chunked"),
        ("in.onnx out.onnx --chunk-size 0", "positive"),
    ],
)
def test_a_bad_call(words, complaint, block, cli):
    Path("cut.onnx").write_bytes(Path("in.onnx").read_bytes()[:500])
    assert complaint in cli("onnx", *words.split(), status=2).stderr


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 8, 2, padding="same"), nn.PReLU(8), nn.BatchNorm2d(8), nn.Hardswish()),
            *(nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.InstanceNorm2d(8)),
            *(nn.ReflectionPad2d(1), nn.AvgPool2d(2), nn.PixelShuffle(2), nn.GroupNorm(1, 2)),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReLU6(), nn.Conv2d(2, 6, 4, 4)),
        )
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 4)

    def forward(self, x):
        y = self.image(x)
        tokens = self.norm(y.flatten(2).transpose(1, 2))
        tokens = F.gelu((tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens)
        return self.head(tokens.mean(1)), F.interpolate(y, x.shape[2:])[:, 1::2].flip(1)


@pytest.mark.filterwarnings("ignore:Using padding")
def test_common_layers_go_to_ncnn_with_dynamic_sizes(cli):
    model = Layers().eval()
    save(model, "net.onnx", torch.randn(1, 3, 16, 16), dynamic={2: "height", 3: "width"})
    cli("convert", "net.onnx", "fp16=0")
    x = torch.randn(1, 3, 40, 24)
    for actual, expected in zip(patcher.load("net")(x).values(), model(x), strict=True):
        assert_close(torch.from_numpy(actual), expected, 1e-4)


def test_an_operator_that_cannot_be_read_is_named(cli):
    save(Fn(torch.det), "net.onnx", torch.randn(9, 9))
    assert "Det cannot be read" in cli("convert", "net.onnx", status=1).stdout
