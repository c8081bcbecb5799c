"""DepthART's custom ONNX operator: what it means, and how to put a graph in a node's place."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import onnx_ir as ir

from patcher.errors import UsageError

SCAN = ("com.depthart", "SelectiveScan")

_numbers = count()

# All in float64. A step is (batch, channels, states), and time is the last axis.
_RECURRENCE = """
<ir_version: 8, opset_import: ["": 13]>
recurrence (u, delta, A, B, C, {optional}) => (y) {{
    sizes = Shape(u)
    zero = Constant<value = int64[1] {{0}}>()
    one = Constant<value = int64[1] {{1}}>()
    two = Constant<value = int64[1] {{2}}>()
    rest = Constant<value = int64[1] {{-1}}>()
    unit = Constant<value = double {{1}}>()
    batch = Gather(sizes, zero)
    channels = Gather(sizes, one)
    length = Gather(sizes, two)
    A_sizes = Shape(A)
    states = Gather(A_sizes, one)
    rates = Cast<to = 11>(A)
    {spread}
    magnitude = Abs(biased)
    low = Neg(magnitude)
    small = Exp(low)
    above_one = Add(small, unit)
    correction = Log(above_one)
    nothing = Sub(unit, unit)
    positive = Max(biased, nothing)
    smooth = Add(positive, correction)
    dt = Identity({step})
    x = Mul(dt, u_all)
    state_sizes = Concat<axis = 0>(batch, channels, states)
    start = Expand(nothing, state_sizes)
    column_sizes = Concat<axis = 0>(states, one)
    column = Expand(unit, column_sizes)
    last, read = Scan<
        num_scan_inputs = 4, scan_input_axes = [3, 3, 3, 3], scan_output_axes = [3],
        body = step (
            double[?, ?, ?] h, double[?, ?, ?] dt_t, double[?, ?, ?] x_t, double[?, ?, ?] B_t,
            double[?, ?, ?] C_t
        ) => (double[?, ?, ?] next, double[?, ?, ?] y_t) {{
            exponent = Mul(dt_t, rates)
            decay = Exp(exponent)
            kept = Mul(decay, h)
            drive = Mul(x_t, B_t)
            next = Add(kept, drive)
            weighted = Mul(next, C_t)
            y_t = MatMul(weighted, column)
        }}
    >(start, dt, x, B_all, C_all)
    {skip}
    shaped = Reshape(total, sizes)
    y = Cast<to = {dtype}>(shaped)
}}
"""
# Repeats groups or heads, which gives (batch, channels, inner, length).
_SPREAD = """
    {x}_double = Cast<to = 11>({x})
    {x}_grouping = Concat<axis = 0>({batch}, rest, one, {inner}, {length})
    {x}_groups = Reshape({x}_double, {x}_grouping)
    {x}_sizes = Shape({x}_groups)
    {x}_count = Gather({x}_sizes, one)
    {x}_each = Div(channels, {x}_count)
    {x}_wider = Concat<axis = 0>(one, one, {x}_each, one, one)
    {x}_repeated = Expand({x}_groups, {x}_wider)
    {x}_final = Concat<axis = 0>({batch}, channels, {inner}, {length})
    {x}_all = Reshape({x}_repeated, {x}_final)
"""


def uses_softplus(node: ir.Node) -> bool:
    return bool(node.attributes.get_int("delta_softplus", 1))


def scan_operands(node: ir.Node) -> list[ir.Value | None]:
    """u, delta, A, B, C, D and delta_bias, of which the last two may be None."""
    operands = [value if value is not None and value.name else None for value in node.inputs]
    if not 5 <= len(operands) <= 7 or None in operands[:5] or len(node.outputs) != 1:
        raise UsageError(
            f"the scan {node.name} must take u, delta, A, B and C, and give one output"
        )
    return operands + [None] * (7 - len(operands))


def scan_dtype(node: ir.Node) -> ir.DataType:
    known = (value.dtype for value in (*node.outputs, node.inputs[0]) if value and value.dtype)
    is_float = node.attributes.get_int("out_float", 0)
    return ir.DataType.FLOAT if is_float else next(known, ir.DataType.FLOAT)


def plain_recurrence(node: ir.Node) -> ir.Graph:
    *_, skip, bias = scan_operands(node)
    optional = [name for name, value in (("D", skip), ("bias", bias)) if value is not None]
    layouts = {
        **dict.fromkeys(("u", "delta"), ("batch", "one", "length")),
        **dict.fromkeys(("B", "C"), ("batch", "states", "length")),
        **dict.fromkeys(optional, ("one", "one", "one")),
    }
    lines = [_SPREAD.format(x=x, batch=b, inner=i, length=n) for x, (b, i, n) in layouts.items()]
    lines.append(
        "biased = " + ("Identity(delta_all)" if bias is None else "Add(delta_all, bias_all)")
    )
    text = _RECURRENCE.format(
        optional=", ".join(optional),
        spread="".join(lines),
        step="smooth" if uses_softplus(node) else "biased",
        skip="total = Identity(read)" if skip is None else _SKIP,
        dtype=scan_dtype(node).value,
    )
    return ir.from_onnx_text(text.replace(", )", ")")).graph


_SKIP = "skipped = Mul(u_all, D_all) total = Add(read, skipped)"


def splice(node: ir.Node, part: ir.Graph, operands: Sequence[ir.Value | None]) -> list[ir.Node]:
    """Moves the nodes of `part`, which reads `operands`, into the place of `node`."""
    graph: Any = node.graph
    prefix, nodes = f"{node.name or node.op_type}/{next(_numbers)}", list(part)
    given = [value for value in operands if value is not None and value.name]
    ir.convenience.replace_all_uses_with(list(part.inputs), given)
    weights, results = list(part.initializers.values()), list(part.outputs)
    for inner in part.all_nodes():
        inner.name = f"{prefix}/{inner.name or inner.outputs[0].name}"
        for value in inner.outputs:
            value.name, value.shape = f"{prefix}/{value.name}", None
    part.initializers.clear()
    part.outputs.clear()
    part.remove(nodes)
    for value in weights:
        value.name = f"{prefix}/{value.name}"
        graph.register_initializer(value)
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, results)
    return nodes
