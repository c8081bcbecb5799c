"""Small changes to an ONNX graph."""

from collections.abc import Sequence

import onnx_ir as ir


def replace_node(node: ir.Node, tape: ir.tape.Tape, results: Sequence[ir.Value]) -> None:
    """The new nodes are named after the old one, so that a finding can point at it."""
    assert node.graph is not None
    label = node.name or node.outputs[0].name
    for number, new in enumerate(tape.nodes):
        new.name = f"{label}/{number}"
        for place, value in enumerate(new.outputs):
            value.name = f"{node.outputs[0].name}/{new.op_type}.{number}.{place}"
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs, results
    )


def constant_on(tape: ir.tape.Tape, number: float) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(number, ir.DataType.FLOAT)})
