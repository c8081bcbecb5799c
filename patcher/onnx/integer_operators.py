"""Spells out the operators on quantised values: dequantise, compute in floats, quantise."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from patcher.onnx.editing import replace_node

MICROSOFT = "com.microsoft"  # whose DequantizeLinear has an axis in every opset
_FLOAT = {"to": int(ir.DataType.FLOAT)}

Tape = ir.tape.Tape
Attributes = dict[str, Any]


def spell_out_integer_operators(model: ir.Model) -> ir.Model:
    """The model itself, if it has none."""
    if not any(map(_form_of, model.graph.all_nodes())):
        return model
    model = model.clone()
    model.opset_imports.setdefault(MICROSOFT, 1)
    for node in list(model.graph.all_nodes()):
        if form := _form_of(node):
            tape = Tape()
            replace_node(node, tape, [form(tape, dict(node.attributes), *node.inputs)])
    return model


def _real(tape: Tape, *coded: Any, axis: int = 1) -> ir.Value:
    return tape.op("DequantizeLinear", coded, {"axis": axis}, domain=MICROSOFT)


def _coded(tape: Tape, y: ir.Value, scale: Any = None, zero: Any = None) -> ir.Value:
    return y if scale is None else tape.op("QuantizeLinear", [y, scale, zero], domain=MICROSOFT)


def _real_bias(tape: Tape, bias: Any, *scales: Any) -> ir.Value | None:
    if bias is None:
        return None
    return tape.op("Mul", [tape.op("Cast", [bias], _FLOAT), tape.op("Mul", scales)])


def _of_operands(operator: str, *axes: int) -> Callable[..., ir.Value]:
    """Each operand is followed by its scale and its zero point, and then come the result's."""

    def form(tape: Tape, attributes: Attributes, *inputs: Any) -> ir.Value:
        operands = [_real(tape, *inputs[3 * n : 3 * n + 3], axis=a) for n, a in enumerate(axes)]
        for name in ("channels_last", "opset"):  # `_form_of` has seen that they change nothing
            attributes.pop(name, None)
        return _coded(tape, tape.op(operator, operands, attributes), *inputs[3 * len(axes) :])

    return form


def _convolution(tape: Tape, attributes: Attributes, *inputs: Any) -> ir.Value:
    bias = _real_bias(tape, (*inputs, None)[8], inputs[1], inputs[4])
    operands = [_real(tape, *inputs[:3]), _real(tape, *inputs[3:6], axis=0), bias]
    return _coded(tape, tape.op("Conv", operands, attributes), *inputs[6:8])


def _gemm(tape: Tape, attributes: Attributes, *inputs: Any) -> ir.Value:
    columns = 0 if "transB" in attributes and attributes["transB"].value else 1
    bias = _real_bias(tape, (*inputs, None)[6], inputs[1], inputs[4])
    operands = [_real(tape, *inputs[:3]), _real(tape, *inputs[3:6], axis=columns), bias]
    if "alpha" in attributes:  # which scales the bias too
        attributes["beta"] = attributes["alpha"].value
    return _coded(tape, tape.op("Gemm", operands, attributes), *inputs[7:])


def _concat(tape: Tape, attributes: Attributes, scale: Any, zero: Any, *inputs: Any) -> ir.Value:
    parts = [_real(tape, *inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    return _coded(tape, tape.op("Concat", parts, attributes), scale, zero)


def _scaled_product(tape: Tape, attributes: Attributes, *inputs: Any) -> ir.Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = (*inputs, None, None, None)[:7]
    totals = tape.op("Cast", [tape.op("MatMulInteger", [a, b, a_zero, b_zero])], _FLOAT)
    y = tape.op("Mul", [totals, tape.op("Mul", [a_scale, b_scale])])
    return y if bias is None else tape.op("Add", [y, bias])


def _dynamic_product(tape: Tape, attributes: Attributes, x: Any, b: Any, *rest: Any) -> ir.Value:
    a, scale, zero = tape.op_multi_out("DynamicQuantizeLinear", [x], num_outputs=3)
    return _scaled_product(tape, attributes, a, b, scale, rest[0], zero, *rest[1:])


FORMS: dict[str, Callable[..., ir.Value]] = {
    "QLinearConv": _convolution,
    "QLinearMatMul": _of_operands("MatMul", -2, -1),
    f"{MICROSOFT}.QGemm": _gemm,
    f"{MICROSOFT}.QLinearConcat": _concat,
    f"{MICROSOFT}.MatMulIntegerToFloat": _scaled_product,
    f"{MICROSOFT}.DynamicQuantizeMatMul": _dynamic_product,
    **{f"{MICROSOFT}.QLinear{name}": _of_operands(name, 1, 1) for name in ("Add", "Mul")},
    **{
        f"{MICROSOFT}.QLinear{name}": _of_operands(name, 1)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}


def _form_of(node: ir.Node) -> Callable[..., ir.Value] | None:
    if node.attributes.get_int("channels_last"):
        return None
    if node.op_type == "QLinearSoftmax" and "axis" not in node.attributes:
        return None  # its default is not that of the older Softmax
    return FORMS.get(f"{node.domain}.{node.op_type}".lstrip("."))
