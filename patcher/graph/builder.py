"""Appends typed nodes to a graph."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from patcher.graph.marks import current_work
from patcher.graph.types import TensorType
from patcher.report.findings import Origin
from patcher.torch_private import storage_key

# Equal constants up to this size become one node, so that a mask built in every block is
# seen to be the same mask.
LARGEST_COMPARED_CONSTANT = 1 << 18


class GraphBuilder:
    def __init__(self, locate: Callable[[], Origin], graph: Graph | None = None) -> None:
        self.graph = Graph() if graph is None else graph
        self.locate = locate
        self._constants: dict[Hashable, Node] = {}
        self._keys_by_storage: defaultdict[int, list[Hashable]] = defaultdict(list)

    def input(self, name: str, tensor_type: TensorType) -> Node:
        return self._annotate(self.graph.placeholder(name), tensor_type)

    def constant(self, value: Tensor) -> Node:
        if (key := _identity(value)) not in self._constants:
            node = self.graph.create_node("get_attr", f"constant_{len(self.graph.nodes)}")
            node.meta["constant"] = value.detach()
            self._constants[key] = self._annotate(node, TensorType.of(value))
            self._keys_by_storage[storage_key(value)].append(key)
        return self._constants[key]

    def release(self, storage: int) -> None:
        """Gives the constants in `storage` memory of their own, before it is overwritten."""
        for key in self._keys_by_storage.pop(storage, []):
            node = self._constants.pop(key)
            node.meta["constant"] = node.meta["constant"].clone()

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], types: Any) -> Any:
        """Returns the node, or a node for each result when `types` is a sequence."""
        node = self.graph.create_node("call_function", op)
        node.args, node.kwargs = tuple(args), kwargs  # `create_node` warns of each symbolic size
        self._annotate(node, types)
        if not isinstance(types, list | tuple):
            return node
        return [self.call(operator.getitem, (node, i), {}, item) for i, item in enumerate(types)]

    def _annotate(self, node: Node, types: Any) -> Node:
        origin, is_attention = self.locate(), "scaled_dot_product" in str(node.target)
        work = "attention" if is_attention else current_work.get()
        node.meta.update(type=types, origin=replace(origin, work=work) if work else origin)
        return node


class _Bytes:
    """As a key, it reads only a sample of them until it meets others with the same sample."""

    def __init__(self, content: np.ndarray) -> None:
        self._content, self._hash = content, hash(content[:: len(content) >> 8 | 1].tobytes())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return np.array_equal(self._content, other._content)


def _identity(value: Tensor) -> Hashable:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return id(value)
    if value.numel() <= LARGEST_COMPARED_CONSTANT and not value.is_quantized:
        flat = value.detach().resolve_conj().resolve_neg().flatten()
        if flat.stride() != (1,):
            flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
        return value.shape, value.dtype, _Bytes(flat.view(torch.uint8).numpy())
    return value.shape, value.dtype, storage_key(value), value.storage_offset(), value.stride()
