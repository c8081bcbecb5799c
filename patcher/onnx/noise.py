"""Lets onnxruntime have the very random numbers that a replay drew."""

from collections.abc import Collection

import onnx_ir as ir

from patcher.onnx.editing import replace_node


def noise_input(name: str) -> str:
    return f"{name}.drawn"


def with_noise_as_inputs(model: ir.Model, draws: Collection[str]) -> ir.Model:
    """`draws` has the results of the random nodes."""
    model = model.clone()
    for node in list(model.graph.all_nodes()):
        if (name := str(node.outputs[0].name)) not in draws:
            continue
        usual = ir.DataType.INT32 if node.op_type == "Multinomial" else ir.DataType.FLOAT
        dtype = node.attributes.get_int("dtype") or node.outputs[0].dtype or usual
        noise = ir.Value(name=noise_input(name), type=ir.TensorType(ir.DataType.FLOAT))
        model.graph.inputs.append(noise)
        tape = ir.tape.Tape()
        replace_node(node, tape, [tape.op("Cast", [noise], {"to": int(dtype)})])
    return model
