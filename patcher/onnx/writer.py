"""Writes a lowered graph as ONNX, with PyTorch's own exporter."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.optimizer import optimize_ir
from torch import Tensor

from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import is_fixed
from patcher.toolchain.emit import Emitted, quiet_torchscript

aten = torch.ops.aten

NEWEST_OPSET = 20  # that the exporter writes
_LARGEST_FOLDED = 1 << 16  # elements, so that folding does not write out a broadcast


def _rms_norm(x: Tensor, shape: Any, gain: Tensor, eps: float | None) -> Tensor:
    spread = (x * x).mean(-1, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
    return x / spread.sqrt() * gain


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, scale: Any = None, **_: Any
) -> Tensor:
    if (times := int(q.shape[1]) // int(k.shape[1])) > 1:
        k, v = (torch.stack([x] * times, 2).flatten(1, 2) for x in (k, v))
    scores = q @ k.transpose(2, 3) * (int(q.shape[3]) ** -0.5 if scale is None else scale)
    return (scores if mask is None else scores + mask).softmax(3) @ v


# What the exporter lacks, or writes with operators that few NPUs have.
_STAND_INS: dict[Any, Any] = {
    aten.acosh.default: lambda x: (x + (x * x - 1).sqrt()).log(),
    aten.asinh.default: lambda x: (x.abs() + (x * x + 1).sqrt()).log() * x.sign(),
    aten.atanh.default: lambda x: ((1 + x) / (1 - x)).log() / 2,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.sinh.default: lambda x: (x.exp() - (-x).exp()) / 2,
    aten.expm1.default: lambda x: (x / 2).tanh() * (x.exp() + 1),
    aten.trunc.default: lambda x: x.abs().floor() * x.sign(),
    aten.neg.default: lambda x: x * -1,
    aten.rms_norm.default: _rms_norm,
    aten.scaled_dot_product_attention.default: _attention,
}


def _makes_amounts(node: ir.Node) -> bool | None:
    """The exporter computes the amounts of a Pad, and by default these are left unfolded."""
    return (
        node.op_type == "ConstantOfShape" and node.outputs[0].dtype == ir.DataType.INT64
    ) or None


def to_onnx(
    program: Program,
    example: Sequence[Tensor],
    opset: int,
    scratch: Path,
    names: tuple[Sequence[str], Sequence[str]] | None = None,
) -> ir.Model:
    """`names` are those of the inputs and the outputs."""
    inputs, outputs = names or ([n.name for n in program.inputs], ["result"])
    axes = {
        name: {i: str(size) for i, size in enumerate(type_of(node).shape) if not is_fixed(size)}
        for name, node in zip([*inputs, *outputs], program.inputs + program.outputs, strict=True)
    }
    path = scratch / "exported.onnx"
    with torch.no_grad(), quiet_torchscript(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Emitted(program, _STAND_INS),
            tuple(example),
            path,
            input_names=inputs,
            output_names=outputs,
            opset_version=min(opset, NEWEST_OPSET),
            dynamic_axes=axes,
            dynamo=False,
        )
    model = ir.external_data.load_to_model(ir.load(path))
    optimize_ir(model, output_size_limit=_LARGEST_FOLDED, should_fold=_makes_amounts)
    return model
