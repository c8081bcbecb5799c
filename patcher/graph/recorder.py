"""Records running PyTorch code as a functional graph.

A tensor is *tracked* once it depends on an input. Operators on other tensors simply run, which
folds constants. Writes in place, through views too, are recorded as new values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from patcher.graph.builder import GraphBuilder
from patcher.graph.inference import infer
from patcher.graph.ir import leaves, map_leaves
from patcher.graph.operators import functional_form, is_random, written_tensors
from patcher.graph.sizes import Sizes
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.graph.views import View
from patcher.torch_private import DispatchMode, OpOverload, storage_key

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Recorder(DispatchMode):
    """Runs tracked operators on real tensors, or on fake ones if `fake` is set."""

    def __init__(self, builder: GraphBuilder, sizes: Sizes, fake: bool) -> None:
        super().__init__()
        self.builder, self.sizes, self.fake = builder, sizes, fake
        self._nodes = WeakIdKeyDictionary()
        self._views = WeakIdKeyDictionary()

    def track(self, tensor: Tensor, node: Node) -> Tensor:
        self._nodes[tensor] = node
        return tensor

    def tracked_node(self, tensor: Tensor) -> Node | None:
        view: View | None = self._views.get(tensor)
        if view and (parent := self.tracked_node(view.parent)) is not view.parent_node:
            view.parent_node = parent
            with self:
                self._nodes[tensor] = self.node(view.read(view.parent))
        return self._nodes.get(tensor)

    def node(self, tensor: Tensor) -> Node:
        return self.tracked_node(tensor) or self.builder.constant(tensor)

    def varies(self, arguments: Any) -> bool:
        return any(
            self.tracked_node(x) is not None if isinstance(x, Tensor) else isinstance(x, SYMBOLIC)
            for x in leaves(arguments)
        )

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return torch.device("cpu")
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        varies = self.varies((args, kwargs)) or is_random(op, args)
        if written := written_tensors(op, args, kwargs):
            return self._mutate(op, args, kwargs, written, varies)
        if varies:
            return self.call(op, args, kwargs)
        result = op(*args, **kwargs)
        self._note_views(op, args, kwargs, args[0] if args else None, result)
        return result

    def call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Runs and records an operator that depends on an input."""
        if op is torch.ops.aten.as_strided.default:
            args = self._over_memory(*args)
        operands = map_leaves(Tensor, self.sizes.as_fake, args) if self.fake else args
        result = self.execute(op, operands, kwargs)
        if operands and result is operands[0]:
            return args[0]
        if not any(isinstance(x, Tensor) for x in leaves(result)):
            return result
        node_args, node_kwargs = map_leaves(Tensor, self.node, (args, kwargs))
        nodes = self.record(op, node_args, node_kwargs, map_leaves(Tensor, TensorType.of, result))
        if self._note_views(op, args, kwargs, operands[0] if operands else None, result):
            for tensor, node in zip(leaves(result), leaves(nodes), strict=True):
                self.track(tensor, node)
            return result
        if isinstance(result, Tensor):
            return self.adopt(result, nodes)
        pairs = zip(result, nodes, strict=True)
        items = [self.adopt(x, node) if isinstance(x, Tensor) else x for x, node in pairs]
        return items if isinstance(result, list) else tuple(items)

    def execute(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return infer(self.sizes, op, args, kwargs) if self.fake else op(*args, **kwargs)

    def record(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        """Adds the call, whose tensors are given as nodes, and returns the nodes of its results."""
        return self.builder.call(op, args, kwargs, types)

    def adopt(self, result: Tensor, node: Node) -> Tensor:
        """The tensor that the running code gets for a result that is no view."""
        return self.track(result, node)

    def before_write(self, tensor: Tensor) -> None:
        self.builder.release(storage_key(tensor))

    def _over_memory(self, x: Tensor, sizes: Any, strides: Any, offset: Any = None) -> Args:
        """`as_strided` addresses memory, which a graph does not have: so give it that in order."""
        base = x
        while view := self._views.get(base):
            base = view.parent
        with self:
            memory = base.permute(sorted(range(base.ndim), key=base.stride, reverse=True))
        return memory, sizes, strides, x.storage_offset() if offset is None else offset

    def _note_views(
        self, op: OpOverload, args: Args, kwargs: Kwargs, source: Any, result: Any
    ) -> bool:
        if not isinstance(source, Tensor) or result is source:
            return False
        several = isinstance(result, list | tuple)
        found = False
        for index, item in enumerate(result if several else [result]):
            if isinstance(item, Tensor) and storage_key(item) == storage_key(source):
                parent, place = args[0], index if several else None
                view = View(parent, op, args[1:], kwargs, place, self.tracked_node(parent))
                self._views[item], found = view, True
        return found

    def _mutate(
        self, op: OpOverload, args: Args, kwargs: Kwargs, written: list[Tensor], varies: bool
    ) -> Any:
        if not varies:
            for tensor in written:
                self.before_write(tensor)
            return op(*args, **kwargs)
        functional = functional_form(op, args, kwargs)
        if functional is None:
            return self._mutate_opaquely(op, args, kwargs, written)
        with self:
            values = list(leaves(functional()))
        for tensor, value in zip(written, values, strict=True):
            if torch.Tag.inplace_view in op.tags:  # such as `unsqueeze_`: no element changes
                self.track(tensor, self.node(value))
                self._views.pop(tensor, None)
                self.execute(op, args, kwargs)
                continue
            if tensor.numel() == 0:  # an `out=` argument that is yet to be sized
                self.execute(torch.ops.aten.resize_.default, (tensor, value.shape), {})
            self._assign(tensor, value)
            if not self.fake:
                self.before_write(tensor)
                tensor.copy_(value)
        return written[0] if len(written) == 1 else tuple(written)

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        with self:
            value = value if value.dtype == tensor.dtype else value.to(tensor.dtype)
            while view := self._views.get(tensor):
                tensor, value = view.parent, view.written(value)
        self.track(tensor, self.node(value))

    def _mutate_opaquely(
        self, op: OpOverload, args: Args, kwargs: Kwargs, written: list[Tensor]
    ) -> Any:
        """Keeps a call with no functional form in the graph, where lowering will report it."""
        node_args, node_kwargs = map_leaves(Tensor, self.node, (args, kwargs))
        for tensor in written:
            self.before_write(tensor)
        result = self.execute(op, args, kwargs)
        for tensor in written + [x for x in leaves(result) if isinstance(x, Tensor)]:
            self._views.pop(tensor, None)
            self.track(tensor, self.builder.call(op, node_args, node_kwargs, TensorType.of(tensor)))
        return result
