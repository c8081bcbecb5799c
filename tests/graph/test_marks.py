"""Attention, NMS and experts keep their meaning from capture to the layers."""

import torch
import torchvision
import transformers as T
from generators import SMALL

import patcher


def work_in(model, inputs, folder):
    report = patcher.export(model, folder / "m.pt", inputs, profile=True, fp16=False).report
    assert "by work:" in str(report)
    return [(layer.kind, layer.work) for layer in report.profile]


def test_attention_and_experts(tmp_path):
    config = T.MixtralConfig(
        **SMALL | {"num_hidden_layers": 1}, num_local_experts=2, use_cache=False
    )
    work = work_in(T.MixtralModel(config).eval(), torch.randint(96, (1, 6)), tmp_path)
    assert ("SDPA", "attention") in work
    assert work[-3] == ("BinaryOp", "experts")  # their last layer stands for the shortcut
    assert ("Gemm", "") in work


def test_nms(tmp_path):
    def kept(corners, scores):
        return torchvision.ops.nms(torch.cat([corners, corners + 0.3], 1), scores.sigmoid(), 0.5)

    work = work_in(kept, (torch.rand(12, 2), torch.randn(12)), tmp_path)
    assert ("Sigmoid", "") in work
    assert ("BinaryOp", "nms") in work
