"""How large the float inputs may be. The proof says nothing of values far beyond those it tried."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.exactness import families, is_float
from patcher.graph.ir import Program, family_of, type_of
from patcher.net.limits import scale_of
from patcher.runtime.manifest import Ports

# Times the largest value that was tried. The first leaves room for pixels from 0 to 255, after an
# example from 0 to 1.
_ROOM, _ROOM_IN_FLOAT64 = 1024, 16
_LARGEST_FLOAT = 3.4e38
_HAVE_WEIGHTS = families(
    "linear addmm matmul mm bmm convolution _convolution conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d lstm gru rnn_tanh"
)
# Lowering takes their operands for finite.
_NEED_FINITE = _HAVE_WEIGHTS | families(
    "layer_norm argmax argmin argsort sort topk kthvalue median mode max min scatter_add "
    "scatter_reduce index_add"
)
_BOUND_VALUES = families("clamp clip hardtanh tanh sigmoid sin cos")
_HIDE_VALUES = families("where masked_fill nan_to_num")


def with_input_limits(
    ports: Ports, program: Program, trials: Sequence[Sequence[Tensor]], fp16: bool
) -> Ports:
    pairs = zip(ports.inputs, _limits(program, trials, fp16), strict=True)
    return replace(ports, inputs=[x if x.role else replace(x, largest=most) for x, most in pairs])


def _limits(program: Program, trials: Sequence[Sequence[Tensor]], fp16: bool) -> list[float | None]:
    """For each input, the magnitude past which the loader refuses it."""
    limits: list[float | None] = []
    for node, values in zip(program.inputs, zip(*trials, strict=True), strict=True):
        if not is_float(node) or not all(x.isfinite().all() for x in values):
            limits.append(None)
            continue
        largest = max(scale_of(x.numpy()) for x in values) or 1
        if type_of(node).dtype == torch.float64:  # ncnn rounds it, which loses small differences
            limit = largest * _ROOM_IN_FLOAT64
        elif fp16 and _reaches(node, _HAVE_WEIGHTS, _BOUND_VALUES):  # which magnifies rounding
            limit = max(largest, 1) * _ROOM
        else:
            limit = _LARGEST_FLOAT if _reaches(node, _NEED_FINITE, set()) else 0
        limits.append(float(f"{min(limit, _LARGEST_FLOAT):.2g}") or None)
    return limits


def _reaches(source: Node, wanted: set, ends: set) -> bool:
    pending, seen, ends = [source], {source}, ends | _HIDE_VALUES
    for node in pending:
        for user in node.users:
            if family_of(user) in wanted:
                return True
            is_hiding = family_of(user) in ends or family_of(user) is torch.ops.aten.softmax
            is_mask = family_of(user) is torch.ops.aten.scaled_dot_product_attention
            if user not in seen and user.op != "output" and not (is_hiding or is_mask):
                seen.add(user)
                pending += [user] if is_float(user) else []
    return False
