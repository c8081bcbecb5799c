"""Operators with no reader of ours, by the standard's own definitions of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from torch import Tensor

from patcher.errors import Unsupported
from patcher.graph.sizes import is_fixed
from patcher.onnx.steps import Opsets, Plan, Step, plan_of, schema_of
from patcher.onnx.values import as_tensor, from_file, onnx_dtype


def body_of(step: Step, inputs: Sequence[Any], opsets: Opsets) -> Plan:
    """The operator in terms of simpler ones."""
    schema: Any = schema_of(step.node, opsets)
    opset = opsets[step.node.domain]

    def newest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        version = newest(schema.context_dependent_function_opset_versions)
        types = [_type_of(as_tensor(x)).SerializeToString() for x in inputs]
        node = _node_proto(step).SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(version, node, types)
    else:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    if not text:
        raise Unsupported(step.obstacle or "the standard does not define it for these inputs")
    function = ir.serde.deserialize_function(onnx.FunctionProto.FromString(text))
    return plan_of(function.graph, {**opsets, **function.opset_imports}, step.attributes)


def by_reference(step: Step, inputs: Sequence[Tensor | None], opsets: Opsets) -> tuple[Any, ...]:
    """The results for constant inputs, from the standard's implementation in NumPy."""
    from onnx.reference import ReferenceEvaluator  # which is slow to import

    pairs = zip(step.inputs, inputs, strict=True)
    feed = {value.name: x.numpy() for value, x in pairs if x is not None}
    results: Any = ReferenceEvaluator(_node_proto(step), opsets=dict(opsets)).run(None, feed)
    return tuple(from_file(ir.tensor(np.asarray(result))) for result in results)


def _node_proto(step: Step) -> onnx.NodeProto:
    proto = ir.serde.serialize_node(step.node)
    for attribute in [each for each in proto.attribute if each.ref_attr_name]:
        proto.attribute.remove(attribute)
        if (value := step.attributes.get(attribute.name)) is not None:
            proto.attribute.append(onnx.helper.make_attribute(attribute.name, value))
    return proto


def _type_of(x: Any) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    if isinstance(x, list):
        return onnx.helper.make_sequence_type_proto(_type_of(x[0]))
    shape = [int(size) if is_fixed(size) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx_dtype(x), shape)
