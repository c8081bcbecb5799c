"""ncnn's known faults. A test that shows a fault fails once a release of ncnn has fixed it."""

import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from arm_runs import arm_device, is_right, needs_emulator, on_arm
from case import Fn
from kernel_sweep.cases import Case, all_cases
from kernel_sweep.comparing import differences
from kernel_sweep.main import unexplained
from score import export_with_pnnx
from torch import nn

import patcher
from patcher.net.layers import read_layers


@pytest.fixture
def arm():
    with arm_device() as device:
        yield device


def depthwise(width):
    settings = {0: 16, 1: 3, 3: 2, 4: 1, 5: 1, 6: 144, 7: 16}
    return Case("ConvolutionDepthWise", settings, [(16, 6, 2 * width)])


def strided():
    layers = nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.BatchNorm2d(16), nn.ReLU6()
    return nn.Sequential(*layers).eval()


@needs_emulator
def test_the_strided_depthwise_kernel_is_wrong_at_half_of_the_widths(arm):
    wrong = differences([*map(depthwise, range(1, 9))], arm, ["fp32", "fp16"])
    assert [(x.shapes[0][-1] // 2, precision) for x, precision, _ in wrong] == [
        (width, "fp16") for width in (2, 3, 6, 7)
    ]


@needs_emulator
def test_a_dynamic_export_avoids_it_at_every_width(converts):
    model = strided()
    converted = converts(model, torch.randn(1, 16, 8, 16), inputs2=torch.randn(1, 16, 9, 24))
    for width in 9, 11, 14, 16:
        x = torch.randn(1, 16, 6, width)
        assert is_right(on_arm(converted.stem, x), [model(x)])


@needs_emulator
@pytest.mark.parametrize(("width", "crops"), [(28, 1), (32, 0)])
def test_a_fixed_export_pays_for_it_only_at_a_faulty_width(width, crops, converts):
    model, x = strided(), torch.randn(2, 16, 6, width)
    converted = converts(model, x, fp16=True)
    assert converted.layers == ["Input", "ConvolutionDepthWise", *["Crop"] * crops]
    assert is_right(on_arm(converted.stem, x), [model(x)])


def test_a_cast_between_the_convolution_and_its_crop_is_no_fault(converts):
    layer = strided()[0]
    layer.weight.data.abs_()  # weights that cancel would keep it in fp32
    converted = converts(lambda x: layer(x) > 1000, torch.randn(1, 16, 6, 28))
    kinds = [layer.kind for layer in read_layers(Path(f"{converted.stem}.ncnn.param"))]
    assert kinds[1:4] == ["ConvolutionDepthWise", "Tile", "Crop"]


def build():
    torch.manual_seed(0)
    return strided(), torch.randn(1, 16, 6, 28)


def test_a_trace_avoids_it_and_stock_files_are_refused(stock, cli):
    model, x = build()
    done = cli("verify", f"{__name__}:build", "--ncnn", f"{stock(model, x)}.ncnn.param", status=1)
    assert "error[ncnn-fault]" in done.stdout
    with patcher.wrapped():
        traced = torch.jit.trace(model, x)
    param = Path(f"{stock(traced, x)}.ncnn.param")
    assert "Crop" in param.read_text()
    cli("verify", f"{__name__}:build", "--ncnn", param)
    assert patcher.trace(model, x, inputs2=torch.randn(1, 16, 8, 32)).report.ok


@needs_emulator
def test_a_grouped_int8_convolution_is_wrong_with_8_outputs_in_a_group(arm):
    def grouped(outputs):
        settings = {0: 2 * outputs, 1: 3, 4: 1, 5: 1, 6: 72 * outputs, 7: 2}
        return Case("ConvolutionDepthWise", settings, [(8, 4, 5)], form="int8")

    wrong = differences([grouped(4), grouped(8)], arm, ["fp16"])
    assert [case.settings[0] for case, _, _ in wrong] == [16]


def test_such_a_convolution_is_not_quantised(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=2)).eval()
    example, *samples = torch.rand(17, 1, 3, 12, 12)
    result = patcher.export(model, tmp_path / "m.pt", example, quantize="int8", calibration=samples)
    assert (result.report.quantization.layers, result.report.quantization.left_in_float) == (1, [])
    (got,) = patcher.load(tmp_path / "m")(example).values()
    assert is_right([got], [model(example)])


def resized(x):
    return F.interpolate(x, (x.shape[2] + 3, 2 * x.shape[3]), mode="bilinear")


SIZES = torch.ones(1, 4, 5, 6).cumsum(2), torch.ones(1, 4, 7, 9).cumsum(3)
ONE_RUN = """
import ncnn, sys
net = ncnn.Net()
net.load_param(f"{sys.argv[1]}.ncnn.param")
net.load_model(f"{sys.argv[1]}.ncnn.bin")
print("running", flush=True)  # Valgrind also complains of the loader of libraries
with net.create_extractor() as extractor:
    extractor.input("in0", ncnn.Mat(6, 5, 4))
    assert extractor.extract("out0")[1].w == 12
"""


def build_resized():
    return Fn(resized), SIZES[0]


@pytest.fixture
def resizers(converts, tmp_path):
    """The stems of stock pnnx's files, of an export, and of pnnx's files for our trace."""
    traced = patcher.trace(Fn(resized), SIZES[0], inputs2=SIZES[1])
    for name, model in ("stock", Fn(resized)), ("traced", traced):
        export_with_pnnx(model, tmp_path / f"{name}.pt", SIZES[:1], SIZES[1:])
    exported = converts(resized, SIZES[0], inputs2=SIZES[1])
    exported.assert_matches(torch.randn(1, 4, 3, 11))
    return tmp_path / "stock", exported.stem, tmp_path / "traced"


@pytest.mark.filterwarnings("ignore:The input to trace is already")
def test_only_stock_files_have_an_interp_that_lacks_its_reference(resizers, cli):
    for stem, status in zip(resizers, (1, 0, 0), strict=True):
        param = f"{stem}.ncnn.param"
        done = cli("verify", f"{__name__}:build_resized", "--ncnn", param, status=status)
        assert ("error[ncnn-fault]" in done.stdout) == bool(status)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="it needs Valgrind")
@pytest.mark.filterwarnings("ignore:The input to trace is already")
def test_such_an_interp_reads_outside_its_memory(resizers):
    def reads_outside(stem):
        checker = "valgrind", "--quiet", "--undef-value-errors=no", "--redzone-size=128"
        command = *checker, sys.executable, "-c", ONE_RUN, stem
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return "Invalid read" in log.partition("running")[2]

    assert [*map(reads_outside, resizers)] == [True, False, False]


@needs_emulator
@pytest.mark.slow
def test_a_slice_of_the_sweep_finds_no_other_fault(arm):
    known = Counter()
    assert unexplained(all_cases()[::11], arm, known) == []
    assert len(known) == 2


def test_a_convolution_with_spare_columns_is_traced_to_its_module(tmp_path):
    model = nn.Sequential(nn.Tanh(), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Tanh()).eval()
    x = torch.randn(1, 8, 12, 12)
    profile = patcher.export(model, tmp_path / "m.pt", x, profile=True).report.profile
    assert [x.module for x in profile if x.kind in ("ConvolutionDepthWise", "Crop")] == ["1", "1"]
