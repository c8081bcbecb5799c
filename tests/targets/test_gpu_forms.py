"""Files for Vulkan have forms that stay on the GPU, and those are right on any device."""

import numpy as np
import pytest
import torch
from device_runs import run_on
from torch import nn

pytestmark = pytest.mark.slow


def product(a, b):
    return (a.tanh() @ b.tanh()).tanh()


def assert_right_on(modes, converted, *inputs):
    wanted = converted.model(*inputs).detach()
    for mode in modes:
        (got,) = run_on(mode, converted.stem, *inputs)
        np.testing.assert_allclose(got, wanted, atol=0.02 * float(wanted.abs().max()))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 5, 8), (1, 8, 6)),
        ((1, 3, 5, 8), (1, 3, 8, 6)),
        ((2, 3, 5, 8), (2, 3, 8, 6)),
        ((1, 2, 3, 5, 8), (1, 2, 3, 8, 6)),
        ((1, 3, 5, 8), (1, 1, 8, 6)),
        ((1, 1, 5, 8), (1, 3, 8, 6)),
    ],
)
def test_a_product_of_two_inputs_stays_on_the_gpu(left, right, vulkan, converts):
    converted = converts(product, torch.randn(left), torch.randn(right), target="ncnn-vulkan")
    assert "MatMul" not in converted.layers
    assert_right_on(vulkan, converted, torch.randn(left), torch.randn(right))


def test_the_stack_may_change_its_size(vulkan, converts):
    def drawn(heads, rows):
        return torch.randn(1, heads, rows, 8), torch.randn(1, heads, 8, rows)

    converted = converts(product, *drawn(3, 5), inputs2=drawn(4, 7), target="ncnn-vulkan")
    assert "MatMul" not in converted.layers
    for sizes in (1, 4), (6, 9):
        converted.assert_matches(*drawn(*sizes))
        assert_right_on(vulkan[:1], converted, *drawn(*sizes))


@pytest.mark.parametrize(
    ("left", "right"), [((1, 2, 1, 5, 8), (1, 1, 3, 8, 6)), ((1, 99, 2, 3), (1, 99, 3, 2))]
)
def test_other_broadcasts_and_tall_stacks_keep_their_form(left, right, vulkan, converts):
    converted = converts(product, torch.randn(left), torch.randn(right), target="ncnn-vulkan")
    assert "MatMul" in converted.layers


def test_files_for_a_cpu_keep_their_form(converts):
    assert "MatMul" in converts(product, torch.randn(1, 3, 5, 8), torch.randn(1, 3, 8, 6)).layers


def test_a_product_that_needs_only_its_sums_in_fp32_stays_on_the_gpu(vulkan, converts):
    model = nn.Sequential(nn.Conv2d(8, 4096, 1), nn.Conv2d(4096, 8, 3), nn.Conv2d(8, 8, 1))
    x = torch.randn(1, 8, 6, 6)
    for_cpu = converts(model, x, fp16=True).result.report.precision
    assert for_cpu.gpu_round_trips == {"layers in fp32": 1}
    converted = converts(model, x, fp16=True, target="ncnn-vulkan")
    for_gpu = converted.result.report.precision
    assert [layer.module for layer in for_gpu.in_fp32] == ["1 (Conv2d)"]
    assert for_gpu.gpu_round_trips == {}
    assert_right_on(vulkan, converted, torch.randn_like(x))
