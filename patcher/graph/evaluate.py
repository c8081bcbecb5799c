"""Runs a graph on real tensors."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import Program, ancestors, constant_of, map_leaves
from patcher.graph.sizes import expression_of, substitute
from patcher.graph.types import SYMBOLIC

StandIns = Mapping[Any, Callable[..., Any]]  # what to run in place of an operator
Compute = Callable[[Node, Any, Any], Any]  # a node's value, from its arguments and keywords

_MOST_KEPT = 1 << 15  # elements


def run_nodes(nodes: Sequence[Node], compute: Compute) -> Iterator[tuple[Node, Any]]:
    """Yields each node with `compute(node, args, kwargs)`, and drops values no longer used."""
    last_reader = {source: node for node in nodes for source in node.all_input_nodes}
    values: dict[Node, Any] = {}
    for node in nodes:
        value = compute(node, *map_leaves(Node, values.get, (node.args, node.kwargs)))
        if node in last_reader:
            values[node] = value
        for source in node.all_input_nodes:
            if last_reader[source] is node:
                values.pop(source, None)
        yield node, value


def computer(
    program: Program, inputs: Sequence[Tensor], stand_ins: StandIns | None = None
) -> Compute:
    """What `run_nodes` needs to run the program on these inputs."""
    fed = dict(zip(program.inputs, inputs, strict=True))
    binding = program.sizes.bind([x.shape for x in inputs])

    def compute(node: Node, args: Any, kwargs: Any) -> Any:
        if not callable(node.target):
            return fed[node] if node in fed else constant_of(node)
        args, kwargs = map_leaves(
            SYMBOLIC, lambda size: substitute(expression_of(size), binding), (args, kwargs)
        )
        return (stand_ins or {}).get(node.target, node.target)(*args, **kwargs)

    return compute


def values_of(
    program: Program, inputs: Sequence[Tensor], wanted: Set[Node], stand_ins: StandIns | None = None
) -> Iterator[tuple[Node, Any]]:
    """Yields each node of `wanted` with its value. Nothing that they do not depend on is run."""
    pairs = run_nodes(ancestors(program.graph, wanted), computer(program, inputs, stand_ins))
    return ((node, value) for node, value in pairs if node in wanted)


def evaluate(
    program: Program,
    inputs: Sequence[Tensor],
    wanted: Sequence[Node],
    stand_ins: StandIns | None = None,
) -> list[Any]:
    results = dict(values_of(program, inputs, set(wanted), stand_ins))
    return [results[node] for node in wanted]


class Evaluator:
    """For a graph that is asked about again and again as it grows. It keeps the small values."""

    def __init__(self, program: Program, inputs: Sequence[Tensor]) -> None:
        self._program, self._inputs = program, inputs
        self._kept: dict[Node, Any] = {}

    def value_of(self, wanted: Node) -> Any:
        needed, pending = {wanted}, [wanted]
        while pending:
            if (node := pending.pop()) not in self._kept:
                pending += set(node.all_input_nodes) - needed
                needed.update(node.all_input_nodes)
        plain = computer(self._program, self._inputs)

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            value = self._kept[node] if node in self._kept else plain(node, args, kwargs)
            if isinstance(value, Tensor) and value.numel() <= _MOST_KEPT:
                self._kept[node] = value
            return value

        nodes = [node for node in self._program.graph.nodes if node in needed]
        return deque(run_nodes(nodes, compute), maxlen=1)[0][1]
