"""Findings in the terms of someone who has only the ONNX file."""

from dataclasses import replace

import onnx_ir as ir

from patcher.onnx.steps import origin_of
from patcher.report.findings import Finding

_FOR_SOURCE_CODE = ("unsupported-op", "capture-failed", "frozen-value")


def cut_at(node: ir.Node) -> str:
    computed = (x for x in node.inputs if x and ir.convenience.get_const_tensor(x) is None)
    before = ", ".join(str(value.name) for value in computed) or "this node"
    return (
        f"cut the file at {before} with onnx.utils.extract_model, convert the parts, "
        "and compute this node in your program"
    )


def reworded(finding: Finding, model: ir.Model) -> Finding:
    """Later stages speak of PyTorch's operators, and advise changes to the source."""
    message = finding.message.replace("fails in PyTorch", "fails in onnxruntime")
    finding = replace(finding, message=message.replace("runs in PyTorch", "runs in onnxruntime"))
    if not (finding.is_error and finding.code in _FOR_SOURCE_CODE):
        return finding
    node = next((x for x in model.graph.all_nodes() if origin_of(x) == finding.origin), None)
    if node is None:
        return finding
    if finding.message.endswith("cannot be converted to ncnn"):
        why = f"it needs {finding.message.split()[0]}: {finding.why}"
        message = f"the ONNX operator {node.op_type} cannot be converted to ncnn"
        finding = replace(finding, message=message, why=why)
    return replace(finding, next=cut_at(node))
