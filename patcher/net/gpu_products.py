"""The pass that keeps products of two matrices on the GPU. ncnn has Gemm there, and no MatMul.

Gemm takes one pair of matrices, so a stack of them becomes a batch, which ncnn loops over. That
takes copies which a CPU is better without, so the pass is only for files that are meant for Vulkan.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from patcher.net.kinds import Shapes
from patcher.net.layers import NO_BIAS, Layer, as_written
from patcher.net.net import Net, fed_through
from patcher.net.settings import MATMUL_TRANSPOSES_B, Gemm, Shape

_MOST_MATRICES = 64  # each is a dispatch of its own
_BATCH_FIRST = {Shape.BATCH_IN: 0, Shape.BATCH_OUT: 0}
_AS_BATCH = "Reshape", {Shape.FORMULA: '"0w,0h,-1"', **_BATCH_FIRST}
_AS_STACK = {4: '"0w,0h,1c,1n"', 5: '"0w,0h,1d,1c,1n"'}  # by rank, with the batch


def matmuls_as_gemms(net: Net, runs: Sequence[Shapes]) -> Net:
    """`runs` has the shapes at each size that is tested."""
    return net.rewritten(lambda x: _as_gemm(x, runs) if x.kind == "MatMul" else [x])


def _as_gemm(layer: Layer, runs: Sequence[Shapes]) -> list[Layer]:
    (result,), ranks = layer.outputs, {blob: len(runs[0][blob]) for blob in layer.inputs}

    def stacks(blob: str) -> list[tuple[int, ...]]:
        return [shapes[blob][:-2] for shapes in runs]

    def most_matrices(blob: str) -> int:
        return max(map(math.prod, stacks(blob)))

    # The loop over a batch repeats a single matrix, and knows no other broadcast.
    whole = [blob for blob in layer.inputs if stacks(blob) == stacks(result)]
    fits = whole and all(blob in whole or most_matrices(blob) == 1 for blob in layer.inputs)
    if min(ranks.values()) < 3 or not fits or most_matrices(result) > _MOST_MATRICES:
        return [layer]
    settings = {Gemm.TRANSPOSES_B: layer.setting(MATMUL_TRANSPOSES_B), Gemm.C_FORM: NO_BIAS}
    gemm = replace(layer, kind="Gemm", settings=as_written(settings))
    if ranks[whole[0]] == 3:
        return [gemm]
    values, sizes, batch = f"{whole[0]}_values", f"{whole[0]}_stack", f"{result}_batch"
    inputs = tuple(values if blob == whole[0] else blob for blob in layer.inputs)
    stacked = [new for old, new in zip(layer.inputs, inputs, strict=True) if ranks[old] > 3]
    back = as_written({Shape.FORMULA: _AS_STACK[ranks[whole[0]]], **_BATCH_FIRST})
    return [
        Layer("Split", values, (whole[0],), (values, sizes), origin=layer.origin),
        *fed_through(replace(gemm, inputs=inputs, outputs=(batch,)), stacked, "batch", _AS_BATCH),
        Layer("Reshape", batch, (batch, sizes), (result,), back, (), layer.origin),
    ]
