"""What a rule may ask about its operands and its result."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import Unsupported
from patcher.graph.ir import constant_of, leaves, type_of
from patcher.graph.sizes import expression_of, is_fixed, is_one
from patcher.graph.types import TensorType
from patcher.lowering.rewriter import ACTIVE, READERS


def is_constant(*values: Any) -> bool:
    """Whether no value depends on an input, so that its numbers can be read."""
    return not ACTIVE.get().varies(values)


def node_of(x: Tensor) -> Node:
    return ACTIVE.get().node(x)


def tensor_of(node: Node) -> Tensor:
    return ACTIVE.get().tensors(node)


def upstream(x: Tensor, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """`x`'s node, and the operands of each node found that `passes`."""
    pending, seen = [node_of(x)], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.all_input_nodes if passes(node) else []


def made_by(x: Any, *ops: Any) -> tuple[Any, ...] | None:
    """The arguments of the call that made `x`, if it is one of `ops`."""
    if not isinstance(x, Tensor) or is_constant(x):
        return None
    node = node_of(x)
    return ACTIVE.get().tensors(tuple(node.args)) if node.target in ops else None


def is_read_once(x: Tensor) -> bool:
    """Whether the call being replaced is all that needs `x`."""
    return node_of(x).meta.get(READERS) == 1


def is_table(weight: Tensor) -> bool:
    """Whether the model also looks up rows in these values."""
    graph = ACTIVE.get().source.graph
    lookups = graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
    return any(torch.equal(constant_of(node.args[0]), weight) for node in lookups)  # type: ignore[arg-type]


def replaced_operator() -> Any:
    return ACTIVE.get().replacing[-1][0]


def result_types() -> list[TensorType]:
    """The shape and dtype of each result of the call being replaced."""
    return list(leaves(ACTIVE.get().replacing[-1][1]))


def result_type() -> TensorType:
    return result_types()[0]


def result_shape() -> list[int]:
    return list(result_type().shape)


def with_defaults(given: tuple[Any, ...], *defaults: Any) -> tuple[Any, ...]:
    """A call leaves out its last arguments where they have their default values."""
    return (*given, *defaults[len(given) :])


def is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float | torch.SymFloat)


def axis(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes(x: Tensor, dims: int | list[int] | None) -> list[int]:
    """Sorted and non-negative. As in PyTorch's reductions, none given means all."""
    given = [dims] if isinstance(dims, int) else dims
    return sorted(axis(x, dim) for dim in given) if given and x.ndim else list(range(x.ndim))


def with_size(shape: Any, dim: int, size: Any) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x.reshape([1] * (rank - x.ndim) + list(x.shape))


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis `dim` of a tensor of this rank."""
    return values.reshape(with_size([1] * rank, dim, values.shape[0]))


def without_ones(shape: Any) -> list[int]:
    return [size for size in shape if not is_one(size)]


def require_fixed(*sizes: int) -> None:
    if not is_fixed(*sizes):
        raise Unsupported("it needs a fixed size along the axes that it works on")


def require_at_most(count: int, limit: int, what: str) -> None:
    """For a dynamic size, the comparison also bounds the valid range."""
    if count > limit:
        raise Unsupported(f"it would need more than {limit:,} {what}")


def input_sizes() -> dict[Any, int]:
    """The dynamic sizes of the inputs, by their symbols."""
    shapes = [type_of(node).shape for node in ACTIVE.get().source.inputs]
    return {expression_of(size): size for shape in shapes for size in shape if not is_fixed(size)}
