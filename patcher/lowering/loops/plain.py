"""Rewrites a graph so that the steps of a loop look alike, however they were written."""

import operator
from typing import Any

import torch
from torch.fx import Node

from patcher.graph.ir import family_of, type_of
from patcher.graph.recorder import Args, Kwargs
from patcher.graph.sizes import is_fixed, same_sizes
from patcher.graph.types import TensorType
from patcher.graph.views import KEEP_ORDER
from patcher.lowering.operands import with_defaults
from patcher.lowering.rewriter import Rewriter
from patcher.torch_private import OpOverload

aten = torch.ops.aten

# Where the result has the operand's type, it is the operand. The number is the operand's place.
_NO_CHANGE = {
    **dict.fromkeys((*KEEP_ORDER, aten.clone, aten.expand, aten.slice, aten.to, aten.type_as), 0),
    aten._to_copy: 0,
    aten.copy: 1,
    aten.slice_scatter: 1,
}
_SPLITS = (aten.unbind, aten.split, aten.split_with_sizes, aten.chunk)


class PlainSteps(Rewriter):
    """Drops calls that change nothing. One step of an axis is always `select`, to read it, and
    `select_scatter`, to write it, and a read of what was written is that value."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._written: dict[Node, tuple[Node, dict[int, Node]]] = {}  # the buffer and its steps

    def visit(self, node: Node, args: Args, kwargs: Kwargs) -> Any:
        if _is_part_of_split(node, args):
            return self._part(args[0][0].args[0], args[1])
        return super().visit(node, args, kwargs)

    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        family = op.overloadpacket
        if (place := _NO_CHANGE.get(family)) is not None and _has_type(args[place], types):
            return args[place]
        if op is aten.select.int and is_fixed(args[2]):
            return self._read(*_from_front(*args), types=types)
        if op is aten.select_scatter.default and is_fixed(args[3]):
            return self._write(args[1], *_from_front(args[0], *args[2:]))
        if family is aten.slice and (step := _single_step(args[0], args[1:])):
            return self._step(args[0], *step, types)
        if family is aten.narrow and args[3] == 1 and isinstance(args[2], int):
            return self._step(args[0], args[1], args[2], types)
        if family is aten.slice_scatter and (step := _single_step(args[0], args[2:])):
            value = self._reshaped(args[1], _without(type_of(args[1]), step[0]))
            return self._write(value, *_from_front(args[0], *step))
        if family in KEEP_ORDER and _is_reshape(args[0]) and types.dtype == type_of(args[0]).dtype:
            return self._reshaped(args[0], types)
        return super().replace(op, args, kwargs, types)

    def _part(self, split: Any, index: int) -> Node:
        x, parts = split.args[0], type_of(split)
        if family_of(split) is aten.unbind:
            dim = with_defaults(split.args, x, 0)[1]
            return self.record(aten.select.int, (x, dim, index), {}, parts[index])
        dim = with_defaults(split.args, x, None, 0)[2]
        start = sum(part.shape[dim] for part in parts[:index])
        bounds = dim, start, start + parts[index].shape[dim]
        return self.record(aten.slice.Tensor, (x, *bounds), {}, parts[index])

    def _step(self, x: Node, dim: int, index: int, types: TensorType) -> Node:
        step = self.record(aten.select.int, (x, dim, index), {}, _without(type_of(x), dim))
        return self._reshaped(step, types)

    def _reshaped(self, x: Node, types: TensorType) -> Node:
        x = x.all_input_nodes[0] if _is_reshape(x) else x
        return self.record(aten.reshape.default, (x, list(types.shape)), {}, types)

    def _read(self, x: Node, dim: int, index: int, *, types: Any) -> Node:
        if x in self._written and x.args[2] == dim:
            buffer, steps = self._written[x]
            if index not in steps:
                return self.record(aten.select.int, (buffer, dim, index), {}, types)
            if _has_type(steps[index], types):
                return steps[index]
        return self.builder.call(aten.select.int, (x, dim, index), {}, types)

    def _write(self, value: Node, x: Node, dim: int, index: int) -> Node:
        node = self.builder.call(
            aten.select_scatter.default, (x, value, dim, index), {}, type_of(x)
        )
        buffer, steps = self._written.pop(x) if x in self._written and x.args[2] == dim else (x, {})
        steps[index] = value
        self._written[node] = buffer, steps
        return node


def _has_type(x: Any, types: TensorType) -> bool:
    own = type_of(x) if isinstance(x, Node) else None
    return own is not None and own.dtype == types.dtype and same_sizes(own.shape, types.shape)


def _is_reshape(x: Node) -> bool:
    return x.target is aten.reshape.default


def _from_front(x: Node, dim: int, index: int) -> tuple[Node, int, int]:
    shape = type_of(x).shape
    return x, dim % len(shape), index % shape[dim] if is_fixed(shape[dim]) else index


def _without(tensor_type: TensorType, dim: int) -> TensorType:
    shape = list(tensor_type.shape)
    del shape[dim]
    return TensorType(tuple(shape), tensor_type.dtype)


def _is_part_of_split(node: Node, args: Args) -> bool:
    """False for the parts of a constant, which are constants."""
    is_part = node.target is operator.getitem and args[0][0].target is operator.getitem
    return is_part and family_of(node.all_input_nodes[0]) in _SPLITS


def _single_step(x: Node, bounds: Args) -> tuple[int, int] | None:
    """The axis and the index, if the slice is one step of it."""
    dim, start, end, step = with_defaults(bounds, 0, None, None, 1)
    size = type_of(x).shape[dim]
    if not is_fixed(size, start, end, step) or len(picked := range(size)[start:end:step]) != 1:
        return None
    return dim, picked[0]
