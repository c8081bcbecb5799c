"""Takes the rounding of activations out of a quantised file. Their clipping stays.

The last bit of a sum can tip a rounding by a whole step, which tips more in the next layer. So no
two runtimes agree on a large quantised network, whereas they do on the network that it stands for.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from patcher.onnx.editing import constant_on, replace_node

_MOVES = {
    "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_IN_FLOATS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_FLOAT = {"to": int(ir.DataType.FLOAT)}


def roundings(model: ir.Model) -> list[ir.Node]:
    """Those whose integers only stand for floats."""
    return [node for node in model.graph if _is_dynamic(node) or _static_route(node)]


def without_roundings(model: ir.Model) -> ir.Model:
    model = model.clone()
    for node in roundings(model):
        if route := _static_route(node):
            _clip_only(node, route, model.opset_imports[""])
        else:
            _pass_through(node)
    return model


def _grid(node: ir.Node) -> tuple[float, Any] | None:
    """The scale and the zero point, if each is one constant."""
    scale, zero = (*node.inputs, None)[1:3]
    step, middle = (ir.convenience.get_const_tensor(x) if x else None for x in (scale, zero))
    if step is None or middle is None or step.size != 1 or middle.dtype.bitwidth < 8:
        return None
    is_plain = step.dtype is ir.DataType.FLOAT and middle.dtype.is_integer()
    return (step.numpy().item(), middle.numpy().ravel()[0]) if is_plain else None


def _static_route(node: ir.Node) -> list[ir.Node]:
    """The nodes that get a QuantizeLinear's integers, if all end as the floats that they were."""
    if node.op_type != "QuantizeLinear" or (grid := _grid(node)) is None:
        return []
    if node.inputs[0] is None or ir.convenience.get_const_tensor(node.inputs[0]) is not None:
        return []
    route, pending = [], list(node.outputs)
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return []
        for user, place in value.uses():
            if user.op_type in _MOVES and place == 0:
                pending += user.outputs[:1] if user.op_type == "MaxPool" else user.outputs
            elif user.op_type == "Shape":
                continue
            elif user.op_type != "DequantizeLinear" or place or _grid(user) != grid:
                return []
            route.append(user)
    return route


def _clip_only(node: ir.Node, route: list[ir.Node], opset: int) -> None:
    for each in (node, *route):
        if each.op_type == "DequantizeLinear":
            tape = ir.tape.Tape()
            replace_node(each, tape, [tape.op("Identity", each.inputs[:1])])
        else:
            _forget_types(each)
    grid, tape = _grid(node), ir.tape.Tape()
    assert grid
    step, codes = grid[0], np.iinfo(grid[1].dtype)
    low, high = ((code - int(grid[1])) * step for code in (codes.min, codes.max))
    if opset < 11:
        clipped = tape.op("Clip", node.inputs[:1], {"min": low, "max": high})
    else:
        clipped = tape.op("Clip", [node.inputs[0], constant_on(tape, low), constant_on(tape, high)])
    replace_node(node, tape, [clipped])


def _is_dynamic(node: ir.Node) -> bool:
    """Whether it only feeds products with stored weights, which are then scaled back."""
    if node.op_type != "DynamicQuantizeLinear" or any(x.is_graph_output() for x in node.outputs):
        return False
    codes, scale, zero = node.outputs
    return (
        all(user.op_type == "Mul" for user in scale.consumers())
        and set(zero.consumers()) == set(codes.consumers())
        and all(place == 0 and _is_product(user) for user, place in codes.uses())
    )


def _is_product(node: ir.Node) -> bool:
    weight, result = node.inputs[1:2], node.outputs[0]
    return (
        node.op_type in _IN_FLOATS
        and all(x is not None and x.is_initializer() for x in weight)
        and all(user.op_type == "Cast" for user in result.consumers())
        and not result.is_graph_output()
    )


def _pass_through(node: ir.Node) -> None:
    """The floats take the place of the integers, with a scale of 1."""
    for product in node.outputs[0].consumers():
        x, weight, _, zero = (*product.inputs, None)[:4]
        tape = ir.tape.Tape()
        real = tape.op("Cast", [weight], _FLOAT)
        if zero is not None:  # ConvInteger has one for all channels
            real = tape.op("Sub", [real, tape.op("Cast", [zero], _FLOAT)])
        _forget_types(product)
        result = tape.op(_IN_FLOATS[product.op_type], [x, real], dict(product.attributes))
        replace_node(product, tape, [result])
        for cast in result.consumers():
            if cast.attributes.get_int("to") == ir.DataType.FLOAT:
                cast.op_type = "Identity"
                cast.attributes.clear()
    tape = ir.tape.Tape()
    _forget_types(node)
    results = [tape.op("Identity", node.inputs), constant_on(tape, 1), constant_on(tape, 0)]
    replace_node(node, tape, results)


def _forget_types(node: ir.Node) -> None:
    for value in node.outputs:
        value.type = value.shape = None
