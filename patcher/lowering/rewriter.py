"""Rebuilds a graph node by node, folding constants and merging equal calls on the way."""

import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import Unsupported
from patcher.graph.builder import GraphBuilder
from patcher.graph.ir import Program, constant_of, leaves, map_leaves, origin_of, type_of
from patcher.graph.operators import is_random
from patcher.graph.recorder import Args, Kwargs, Recorder
from patcher.graph.sizes import expression_of, is_empty, is_fixed, settle
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.lowering.own_operators import relabel
from patcher.report.findings import Origin
from patcher.torch_private import OpOverload, whole_operators

aten = torch.ops.aten

_NEED_PLAIN_STRIDES = {
    aten.as_strided,
    aten.view,
    aten.view_as,
    aten.view_as_complex,
    aten._unsafe_view,
}
READERS = "readers"  # in a new node's meta: how many the nodes have that it stands for
ACTIVE: ContextVar["Rewriter"] = ContextVar("rewriter")


class Rewriter(Recorder):
    """A subclass overrides `replace`. What a replacement calls passes through it too."""

    def __init__(self, program: Program) -> None:
        self.origin = Origin()
        super().__init__(GraphBuilder(lambda: self.origin), program.sizes, fake=True)
        self.source = program
        self.replacing: list[tuple[OpOverload, Any]] = []  # with result types, innermost last
        self._calls: dict[Hashable, Any] = {}
        self._tensors: dict[Node, Tensor] = {}

    def run(self) -> Program:
        copies: dict[Node, Any] = {}
        self.sizes.locate = self.builder.locate
        token = ACTIVE.set(self)
        try:
            with whole_operators():
                for node in self.source.live_nodes():
                    self.origin = origin_of(node)
                    args, kwargs = map_leaves(Node, copies.__getitem__, (node.args, node.kwargs))
                    copy = copies[node] = self.visit(node, args, kwargs)
                    if isinstance(copy, Node):
                        copy.meta[READERS] = copy.meta.get(READERS, 0) + len(node.users)
        finally:
            ACTIVE.reset(token)
        self.builder.graph.output([copies[node] for node in self.source.outputs])
        self.builder.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        return Program(self.builder.graph, self.sizes)

    def visit(self, node: Node, args: Args, kwargs: Kwargs) -> Any:
        types = map_leaves(TensorType, _settled, type_of(node))
        if node.op == "placeholder":
            return self.builder.input(node.name, types)
        if (value := constant_of(node)) is not None:
            return self.builder.constant(value)
        if node.target is operator.getitem:
            return args[0][args[1]]
        return self.record(node.target, args, kwargs, types)  # type: ignore[arg-type]

    def record(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        args, kwargs = map_leaves(SYMBOLIC, settle, (args, kwargs))
        key = op, fingerprint((args, kwargs), lambda node: node)
        if key not in self._calls:
            self._calls[key] = self._fold(op, args, kwargs, types) or self.replace(
                op, args, kwargs, types
            )
        return self._calls[key]

    def replace(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        return self.builder.call(op, args, kwargs, types)

    def apply(
        self, function: Callable[..., Any], op: OpOverload, args: Args, kwargs: Kwargs, types: Any
    ) -> Any:
        """Records `function` in place of a call. Returns None if it answers `NotImplemented`."""
        args, kwargs = self.tensors((args, kwargs))
        self.replacing.append((op, types))
        try:
            with self:
                result = function(*args, **kwargs)
                if result is NotImplemented:
                    return None
                if isinstance(types, TensorType):
                    result = _conform(result, types)
                else:
                    result = [_conform(x, wanted) for x, wanted in zip(result, types, strict=True)]
        finally:
            self.replacing.pop()
        return map_leaves(Tensor, self.node, result)

    def tensors(self, arguments: Any) -> Any:
        """What a rule gets for nodes: real tensors for constants, fake ones for the rest."""
        return map_leaves(Node, self._tensor, arguments)

    def adopt(self, result: Tensor, node: Node) -> Tensor:
        value = constant_of(node)
        if value is not None and is_fixed(*result.shape):
            return value.clone()
        return self.track(result, node)

    def _tensor(self, node: Node) -> Tensor:
        if (value := constant_of(node)) is not None:
            return value
        if node not in self._tensors:
            self._tensors[node] = self.track(self.sizes.fake(type_of(node)), node)
        return self._tensors[node]

    def _fold(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        if isinstance(types, TensorType) and is_empty(types.shape):
            return self.builder.constant(_empty(types))
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, SYMBOLIC) or (isinstance(leaf, Node) and constant_of(leaf) is None):
                return None
        if is_random(op, args):
            return None
        args, kwargs = self.tensors((args, kwargs))
        if op.overloadpacket in _NEED_PLAIN_STRIDES:
            args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
        return map_leaves(Tensor, self.builder.constant, op(*args, **kwargs))


def fingerprint(arguments: Any, of_node: Callable[[Node], Any]) -> Hashable:
    if isinstance(arguments, list | tuple):
        return tuple(fingerprint(item, of_node) for item in arguments)
    if isinstance(arguments, dict):
        return fingerprint(sorted(arguments.items()), of_node)
    if isinstance(arguments, Node):
        return of_node(arguments)
    if isinstance(arguments, SYMBOLIC):
        return expression_of(arguments)
    return repr(arguments)  # which tells 1 from 1.0 and True


def _settled(tensor_type: TensorType) -> TensorType:
    return TensorType(map_leaves(SYMBOLIC, settle, tensor_type.shape), tensor_type.dtype)


def _empty(wanted: TensorType) -> Tensor:
    """A constant, so its dynamic sizes are lost. Only `cat` takes one, and drops it."""
    return torch.empty([size if is_fixed(size) else 0 for size in wanted.shape], dtype=wanted.dtype)


def _conform(result: Any, wanted: TensorType | None) -> Tensor | None:
    """Gives a result its dtype, so that a rule may compute integers and bools as floats."""
    if wanted is None:
        return None
    if is_empty(wanted.shape):
        return _empty(wanted)
    if not isinstance(result, Tensor) or tuple(result.shape) != wanted.shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise Unsupported(f"its replacement returned {got} for a result of {list(wanted.shape)}")
    if result.dtype == wanted.dtype:
        return result
    if result.is_complex() or wanted.dtype.is_complex:
        return result.to(wanted.dtype)
    return relabel(result, wanted.dtype)
