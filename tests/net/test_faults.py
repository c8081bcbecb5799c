"""ncnn's known faults. A test that shows a fault fails once a release of ncnn has fixed it."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from arm_runs import arm_device, is_right, needs_emulator, on_arm
from kernel_sweep.cases import Case, all_cases
from kernel_sweep.comparing import differences
from kernel_sweep.main import unexplained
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
