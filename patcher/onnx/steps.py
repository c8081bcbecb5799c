"""Turns a graph's nodes into steps: a reader with its arguments, or the reason that there is none.

This is the one place where attributes are handed over, so none can be overlooked.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from torch import Tensor

from patcher.errors import Unsupported
from patcher.onnx.operators import load_readers
from patcher.onnx.operators.registry import Reader, reader_of
from patcher.onnx.values import from_file, known
from patcher.report.findings import Origin

Opsets = Mapping[str, int]


@dataclass(eq=False)
class Step:
    operator: str
    reader: Reader | None
    inputs: list[Any]  # each an ir.Value, or None
    attributes: dict[str, Any]
    outputs: list[Any]
    node: ir.Node
    obstacle: str = ""  # why it has no reader
    has_body: bool = False  # whether the standard defines it, attributes and all, by other nodes

    @property
    def origin(self) -> Origin:
        return origin_of(self.node)

    @property
    def bodies(self) -> dict[str, "Plan"]:
        return {name: body for name, body in self.attributes.items() if isinstance(body, Plan)}

    def needs(self) -> Iterator[ir.Value]:
        yield from (value for value in self.inputs if value is not None)
        for body in self.bodies.values():
            yield from body.needs()


@dataclass
class Plan:
    inputs: list[ir.Value]
    steps: list[Step]
    outputs: list[ir.Value]
    opsets: Opsets
    constants: dict[Any, Tensor] = field(default_factory=dict)

    def needs(self) -> Iterator[ir.Value]:
        yield from self.outputs
        for step in self.steps:
            yield from step.needs()

    def add_constant(self, x: Tensor) -> ir.Value:
        self.constants[value := ir.Value()] = known(x)
        return value

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.needs())
                kept.append(step)
        self.steps = kept[::-1]
        self.constants = {value: x for value, x in self.constants.items() if value in needed}


def plan_of(graph: ir.Graph, opsets: Opsets, outer: Mapping[str, Any] | None = None) -> Plan:
    """`outer` has the attributes of the node whose definition this graph is."""
    load_readers()
    steps = [_step(node, opsets, outer or {}) for node in graph]
    plan = Plan(list(graph.inputs), steps, list(graph.outputs), opsets)
    plan.drop_unused()
    for value in plan.needs():
        stored = value.const_value if value.graph is graph and value.is_initializer() else None
        if stored is not None and value not in plan.constants:
            plan.constants[value] = from_file(stored)
    return plan


def origin_of(node: ir.Node) -> Origin:
    named = (value.name for value in node.outputs if value.name)
    return Origin(node.name or next(named, ""), node.op_type)


def schema_of(node: ir.Node, opsets: Opsets) -> onnx.defs.OpSchema | None:
    return _schema(node.op_type, opsets.get(node.domain, 1), node.domain)


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


@cache
def _schema(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _step(node: ir.Node, opsets: Opsets, outer: Mapping[str, Any]) -> Step:
    operator = f"{node.domain}.{node.op_type}".lstrip(".")
    reader = reader_of(operator, opsets.get(node.domain, 1))
    step = Step(operator, reader, _given(node.inputs), {}, _given(node.outputs), node)
    schema: Any = schema_of(node, opsets)
    if schema and node.attributes.keys() <= schema.attributes.keys():
        step.has_body = has_body(schema)
    try:
        step.attributes = _attributes(node, opsets, outer)
        defaults = _defaults(schema)
        if reader is None:
            step.attributes = {**defaults, **step.attributes}
            raise Unsupported("")
        step.attributes = _consumed(reader, step, {**reader.defaults, **defaults})
    except Unsupported as obstacle:
        step.reader, step.obstacle = None, str(obstacle)
    return step


def _given(values: Sequence[ir.Value | None]) -> list[Any]:
    given = [value if value is not None and value.name else None for value in values]
    while given and given[-1] is None:
        given.pop()
    return given


def _consumed(reader: Reader, step: Step, defaults: Mapping[str, Any]) -> dict[str, Any]:
    step.attributes = {**defaults, **step.attributes}
    for name, value in step.attributes.items():
        is_default = name in defaults and value == defaults[name]
        if not (name in reader.names or name in reader.no_effect or is_default):
            raise Unsupported(f"its attribute {name}={value} is not supported")
    if not reader.takes(len(step.inputs)):
        raise Unsupported(f"its input {step.inputs[-1].name} is not supported")
    offered = {**step.attributes, "outputs": len(step.node.outputs)}
    return {name: value for name, value in offered.items() if name in reader.names}


def _attributes(node: ir.Node, opsets: Opsets, outer: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for name, attribute in node.attributes.items():
        if not attribute.is_ref():
            attributes[name] = _plain(attribute.value, opsets, outer)
        elif attribute.ref_attr_name in outer:
            attributes[name] = outer[str(attribute.ref_attr_name)]
    return attributes


def _plain(value: Any, opsets: Opsets, outer: Mapping[str, Any]) -> Any:
    if isinstance(value, ir.Graph):
        return plan_of(value, opsets, outer)
    if isinstance(value, tuple | list):
        return list(value)
    return from_file(value) if isinstance(value, ir.TensorProtocol) else value


@cache
def _defaults(schema: onnx.defs.OpSchema | None) -> dict[str, Any]:
    stored = [each.default_value for each in schema.attributes.values()] if schema else []
    attributes = [ir.serde.deserialize_attribute(each) for each in stored if each.name]
    return {attribute.name: _plain(attribute.value, {}, {}) for attribute in attributes}
