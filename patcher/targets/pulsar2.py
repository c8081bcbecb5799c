"""Checks ONNX operators against the list of an AXERA chip."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from patcher.report.findings import Finding, Origin, merge_repeats
from patcher.report.summary import Report, TargetResult
from patcher.targets.target import ModelForms, Target

_BY_LIST = "by the chip's published list, not compiled or run"
_NEVER = {"Einsum", "If", "Loop", "Scan"}  # other unlisted ones are often folded away or compile
_DEFAULTS = {("AveragePool", "count_include_pad"): 0}


class Pulsar2(Target):
    def check_model(self, model: ModelForms) -> Report:
        return _check_operators(model.onnx().model, self, ())

    def check_rewritten(self, model: ir.Model, added: Sequence[ir.Node]) -> Report:
        return _check_operators(model, self, added)


def _check_operators(model: ir.Model, target: Target, added: Sequence[ir.Node]) -> Report:
    """An operator that is not listed is an error only if it is among those that we `added`."""
    listed = {*target.limits["operators"].split(), *target.limits["more_operators"].split()}
    ours, findings = set(added), []
    if (opset := model.opset_imports.get("", 0)) < target.limits["oldest_opset"]:
        message = f"the file has opset {opset}, and pulsar2 needs {target.limits['oldest_opset']}"
        findings.append(Finding("npu-operator", message, why=_BY_LIST))
    for node in model.graph.all_nodes():
        origin, kind = Origin(node.name or "", node.op_type), node.op_type
        if node.domain or kind not in listed:
            is_ours_to_fix = kind in ("Einsum", "SelectiveScan")
            advice = "`pnnx-patcher onnx` rewrites it" if is_ours_to_fix else ""
            advice = "give fixed sizes with inputshape" if kind == "Shape" else advice
            is_error = bool(node.domain) or kind in _NEVER or node in ours
            message = f"{kind} is not on the list of {target.name}"
            findings.append(
                Finding(
                    "npu-operator",
                    message,
                    "error" if is_error else "warning",
                    origin,
                    _BY_LIST,
                    advice,
                )
            )
        for problem in _problems(node, target.limits["attributes"].get(kind, {})):
            findings.append(
                Finding("npu-attribute", f"{kind} {problem}", "warning", origin, _BY_LIST)
            )
    count = sum(finding.count for finding in findings)
    summary = f"{count} nodes are outside the list" if count else "every node is on the list"
    return Report(merge_repeats(findings), targets=[TargetResult(target.name, _BY_LIST, summary)])


def _problems(node: ir.Node, allowed_values: dict[str, list[Any]]) -> Iterator[str]:
    for name, allowed in allowed_values.items():
        attribute = node.attributes.get(name)
        value = attribute.value if attribute else _DEFAULTS.get((node.op_type, name))
        values = list(value) if isinstance(value, list | tuple) else [value]
        if _matters(node, name, value) and not set(values) <= set(allowed):
            wanted = f"only {' or '.join(map(str, allowed))}" if allowed else "none"
            yield f"has {name}={value}, and the chip takes {wanted}"
    second = node.inputs[1] if len(node.inputs) > 1 else None
    constant = None if second is None else ir.convenience.get_const_tensor(second)
    if node.op_type == "Pow" and (constant is None or constant.size > 1):
        yield "has an exponent that is not one constant number"
    if node.op_type == "Gather" and second is not None and len(second.shape or ()) > 1:
        yield "has indices of more than one axis"


def _matters(node: ir.Node, name: str, value: Any) -> bool:
    if name == "count_include_pad":
        return any(node.attributes.get_ints("pads", ()))
    if name == "nearest_mode":
        return value is not None and node.attributes.get_string("mode", "nearest") == "nearest"
    shape = node.inputs[0].shape if node.inputs and node.inputs[0] is not None else None
    is_last_axis = name == "axis" and shape is not None and value == len(shape) - 1
    return value is not None and not is_last_axis
