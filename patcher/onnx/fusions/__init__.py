"""Puts back together the layers that an exporter took apart."""

from patcher.onnx.fusions.activations import fuse_activations
from patcher.onnx.fusions.affine import fold_into_weights
from patcher.onnx.steps import Plan


def fuse(plan: Plan) -> None:
    for fusion in (fuse_activations, fold_into_weights):
        plan.drop_unused()
        fusion(plan)
    plan.drop_unused()
