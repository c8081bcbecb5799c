"""The count of the times that values leave the GPU, and the table that it rests on."""

import json
import subprocess
import sys

import pytest
import torch
from kernel_sweep.cases import all_cases
from torch import nn

from patcher.net.layers import Layer
from patcher.net.round_trips import runs_on_gpu

ASK_NCNN = """
import json, sys, ncnn
if ncnn.get_gpu_count():
    found = {}
    for kind in sys.argv[1:]:
        net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        net.load_param_mem(f"7767517\\n2 2\\nInput in 0 1 a\\n{kind} it 1 1 a b\\n")
        found |= {kind: layer.support_vulkan for layer in net.layers()[1:] if layer}
    print(json.dumps(found))
"""


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Conv2d(3, 8, 3), middle, nn.Conv2d(8, 4, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x.cumsum(-1)))).cumsum(-1)


@pytest.mark.parametrize(
    ("middle", "trips"),
    [(torch.tanh, {}), (lambda x: (x @ x.tanh().mT).tanh() / 4 + x, {"MatMul": 1})],
)
def test_only_trips_between_products_count(middle, trips, converts):
    report = converts(Between(middle), torch.randn(1, 3, 8, 8) / 4, fp16=True).result.report
    assert report.precision.gpu_round_trips == trips
    assert ("round trips to the CPU: 1 for MatMul" in str(report)) == bool(trips)


def test_a_mark_of_the_batch_axis_costs_no_trip(converts):
    model = Between(lambda x: nn.functional.avg_pool3d(x[:, None].tanh(), 1)[:, 0])
    converted = converts(model, torch.randn(1, 3, 8, 8) / 4, fp16=True)
    assert "Pooling3D" not in converted.layers
    assert converted.result.report.precision.gpu_round_trips == {}


def test_the_table_is_ncnns():
    kinds = sorted({case.kind for case in all_cases()})
    printed = subprocess.check_output([sys.executable, "-c", ASK_NCNN, *kinds], text=True)
    if not printed:
        pytest.skip("there is no Vulkan device")
    assert len(found := json.loads(printed)) > 40
    assert found == {kind: runs_on_gpu(Layer(kind, "it", ("a",), ("b",))) for kind in found}
