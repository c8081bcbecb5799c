"""Puts back together the layers that an exporter took apart."""

from patcher.onnx.fusions.activations import fuse_activations
from patcher.onnx.fusions.angles import fuse_angles
from patcher.onnx.fusions.lookups import simplify_lookups
from patcher.onnx.fusions.repeats import merge_repeats
from patcher.onnx.steps import Plan


def fuse(plan: Plan) -> None:
    for fusion in (merge_repeats, simplify_lookups, fuse_activations, fuse_angles):
        plan.drop_unused()
        fusion(plan)
    plan.drop_unused()
