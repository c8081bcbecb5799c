"""Puts dynamic sizes into a trace, each read off a tensor that has it."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from patcher.errors import ExportError
from patcher.graph.ir import Program, constant_of, map_leaves, origin_of, type_of
from patcher.graph.size_arithmetic import compute_size
from patcher.graph.sizes import expression_of, is_fixed, is_one
from patcher.graph.types import SYMBOLIC
from patcher.lowering.own_operators import marked
from patcher.report.findings import Finding

Places = dict[sympy.Basic, tuple[Tensor, int]]


class SizeReader:
    """Prefers a tensor that has the whole size, which keeps ncnn's expressions short."""

    def __init__(self, program: Program, fed: Mapping[Node, Tensor]) -> None:
        self._current = program.sizes.current
        self._inputs = list(fed.values())
        self._first: Places = {}
        for node, tensor in fed.items():
            self.note(node, tensor)
        for node, tensor in fed.items():
            self._note_batched_input(node, tensor)

    def note(self, node: Node, tensor: Any) -> None:
        """A layer runs once for each item of any batch that it sees, if only to read a size."""
        if (places := self._places(node, tensor)) and not _may_be_batched(node):
            self._first = places | self._first

    def read(self, reader: Node, operand: Tensor, sizes: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        """The operand to use, and `sizes` as traced values."""
        source = reader.all_input_nodes[0]
        places, rulers = self._first | self._places(source, operand), []

        def known(expression: sympy.Basic) -> Any:
            if expression not in places:
                return None
            tensor, dim = places[expression]
            rulers.append(tensor)
            return tensor.size(dim)

        def compute(size: Any) -> Any:
            value = compute_size(self._current(expression_of(size)), known)
            if isinstance(value, Tensor) and value.is_floating_point():
                message = "a size that differs between the examples cannot stay dynamic"
                why = f"pnnx cannot write the formula {size}"
                raise ExportError([Finding("fixed-size", message, "error", origin_of(reader), why)])
            return value

        values = map_leaves(SYMBOLIC, compute, list(sizes))
        is_direct = any(ruler is tensor for ruler in rulers for tensor in self._inputs)
        if rulers and not is_direct and constant_of(source) is not None:
            # pnnx folds what follows from a constant and a size, unless that size is an input's.
            corner = rulers[0][tuple(slice(1) for _ in range(rulers[0].ndim))]
            operand = operand + (corner.sign() * 0.0).reshape([1] * operand.ndim)
        return operand, values

    def _note_batched_input(self, node: Node, x: Tensor) -> None:
        """Measures a corner of it instead, with its dynamic axes behind a batch of 1."""
        places, shape = self._places(node, x), type_of(node).shape
        if places.keys() <= self._first.keys():
            return
        kept = [dim for dim, size in enumerate(shape) if dim == 0 or not is_fixed(size)]
        corner = x[tuple(slice(None) if dim in kept else slice(1) for dim in range(len(shape)))]
        filler = [1] if len(kept) == 1 else []
        ruler = marked(corner.reshape(1, *(x.size(dim) for dim in kept), *filler))
        self._first = {s: (ruler, 1 + kept.index(d)) for s, (_, d) in places.items()} | self._first

    def _places(self, node: Node, tensor: Any) -> Places:
        shape = type_of(node).shape if isinstance(tensor, Tensor) else ()
        dynamic = [(dim, size) for dim, size in enumerate(shape) if not is_fixed(size)]
        return {self._current(expression_of(size)): (tensor, dim) for dim, size in dynamic}


def _may_be_batched(node: Node) -> bool:
    shape = type_of(node).shape
    return len(shape) > 1 and not is_one(shape[0])
