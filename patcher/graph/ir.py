"""What a graph holds.

It is a `torch.fx.Graph` of functional ATen calls. Each node has a type and an origin, a
constant carries its value, and a size that varies stands in the arguments as a `SymInt`.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from patcher.graph.sizes import Sizes
from patcher.report.findings import Origin


@dataclass(frozen=True)
class Program:
    graph: Graph
    sizes: Sizes

    @property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> list[Node]:
        return list(leaves(self.graph.output_node().args))

    def cast_inputs(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The model's own inputs, in the dtypes that this graph takes."""
        return [x.to(type_of(node).dtype) for x, node in zip(tensors, self.inputs, strict=True)]

    def live_nodes(self) -> list[Node]:
        """The inputs and whatever an output depends on, in order."""
        return ancestors(self.graph, self.inputs + self.outputs)


def type_of(node: Node) -> Any:
    """A `TensorType`, or a list of them for an operator with several results."""
    return node.meta["type"]


def origin_of(node: Node) -> Origin:
    return node.meta["origin"]


def family_of(node: Node) -> Any:
    """The operator without its overload, such as `aten.add`. None for any other node."""
    return getattr(node.target, "overloadpacket", None)


def constant_of(node: Node) -> Tensor | None:
    return node.meta.get("constant")


def dense_constant(node: Node) -> Tensor:
    """The node keeps it, so that a transposed weight is copied once."""
    node.meta["constant"] = node.meta["constant"].contiguous().detach()
    return node.meta["constant"]


def ancestors(graph: Graph, wanted: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """With `wanted` themselves. Nothing is listed for the sake of a node that is `known`."""
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if node in needed and node not in known:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


# torch's pytree does these two as well, at several times the cost on the hottest path.
_NESTED = list, tuple, dict


def leaves(arguments: Any) -> Iterator[Any]:
    if not isinstance(arguments, _NESTED):
        return iter((arguments,))
    found: list[Any] = []
    for item in arguments.values() if isinstance(arguments, dict) else arguments:
        found += leaves(item) if isinstance(item, _NESTED) else (item,)
    return iter(found)


def map_leaves(kind: Any, function: Callable[[Any], Any], arguments: Any) -> Any:
    if not isinstance(arguments, _NESTED):
        return function(arguments) if isinstance(arguments, kind) else arguments
    if isinstance(arguments, dict):
        return {key: map_leaves(kind, function, item) for key, item in arguments.items()}
    items = [map_leaves(kind, function, item) for item in arguments]
    return items if isinstance(arguments, list) else tuple(items)
