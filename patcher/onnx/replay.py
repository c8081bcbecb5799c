"""Replays an ONNX graph with PyTorch's operators."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import ExportError
from patcher.graph.sizes import is_fixed
from patcher.onnx.operators import OPERATORS, as_tensor
from patcher.report.findings import Finding, Origin, merge_repeats
from patcher.torch_private import FakeTensor, without_modes

# Shapes with a dynamic size stay NumPy arrays of Python numbers, through these operators.
_ON_SHAPES: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide, "Mod": np.mod,
    "Neg": np.negative, "Identity": lambda x: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, places, axis=0: x.take(places.astype(int), axis),
    "Reshape": lambda x, shape, **_: x.reshape(shape.astype(int)),
    "Slice": lambda x, start, end, *_: x[start[0] : end[0]],
    "Squeeze": lambda x, axes=None: x.squeeze(),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Equal": lambda a, b: np.vectorize(lambda m, n: bool(m == n))(a, b),
    "Where": np.where,
}  # fmt: skip
_TAKE_SHAPES = {"ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile"}


def replay_graph(
    graph: ir.Graph, given: Mapping[str, Tensor], at: Callable[[Origin | None], None]
) -> Any:
    if unknown := [node for node in graph if node.op_type not in OPERATORS.keys() | {"Shape"}]:
        raise ExportError(merge_repeats(map(_unsupported, unknown)))
    values: dict[Any, Any] = {value: given[str(value.name)] for value in graph.inputs}
    values |= {value: _constant(value.const_value) for value in graph.initializers.values()}
    for node in graph:
        at(_origin(node))
        results = _run(node, [values.get(value) for value in node.inputs], graph.opset_imports[""])
        several = results if isinstance(results, list | tuple) else [results]
        values.update(zip(node.outputs, several, strict=False))
    at(None)
    return {value.name: as_tensor(values[value]) for value in graph.outputs}


def _run(node: ir.Node, inputs: list[Any], opset: int) -> Any:
    kind = node.op_type
    options = {name: _constant(attribute.value) for name, attribute in node.attributes.items()}
    if kind == "Shape":
        return _shape(np.array(inputs[0].shape[options.get("start") : options.get("end")], object))
    has_shapes = any(isinstance(x, np.ndarray) for x in inputs)
    if has_shapes and kind == "Cast" and ir.DataType(options["to"]).is_integer():
        return inputs[0]
    is_on_shapes = has_shapes and not any(isinstance(x, FakeTensor) for x in inputs)
    is_data = kind in _TAKE_SHAPES and not isinstance(inputs[0], np.ndarray)
    if is_on_shapes and kind in _ON_SHAPES and not is_data:
        arrays = [np.array(x.tolist(), object) for x in inputs if x is not None]
        return _shape(np.asarray(_ON_SHAPES[kind](*arrays, **options), object))
    if kind not in _TAKE_SHAPES:
        inputs = [x if x is None else as_tensor(x) for x in inputs]
    if kind == "Split":
        options["num_outputs"] = len(node.outputs)
    if kind in ("Softmax", "LogSoftmax") and opset < 13:  # over all the axes from `axis` on
        return OPERATORS[kind](inputs[0].flatten(options.get("axis", 1))).reshape(inputs[0].shape)
    return OPERATORS[kind](*inputs, **options)


def _shape(sizes: np.ndarray) -> Tensor | np.ndarray:
    return as_tensor(sizes) if is_fixed(*sizes.flat) else sizes


def _constant(value: Any) -> Any:
    if not isinstance(value, ir.TensorProtocol):
        return value
    with without_modes():
        array = value.numpy()
        return torch.from_numpy(
            array.astype("f" if value.dtype.is_floating_point() else array.dtype)
        )


def _origin(node: ir.Node) -> Origin:
    return Origin(node.name or str(node.outputs[0].name), node.op_type)


def _unsupported(node: ir.Node) -> Finding:
    message = f"the ONNX operator {node.op_type} cannot be read"
    advice = "convert the PyTorch model that the file came from"
    return Finding("unsupported-op", message, origin=_origin(node), next=advice)
