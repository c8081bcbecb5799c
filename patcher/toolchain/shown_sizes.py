"""Chooses the shapes that pnnx is shown. It takes any size that is equal in both for fixed."""

from collections.abc import Iterable, Iterator, Sequence

import sympy
from torch import Tensor
from torch.fx import Node

from patcher.graph.ir import Program, leaves, type_of
from patcher.graph.sizes import Binding, expression_of, is_fixed, substitute
from patcher.toolchain.emit import blob_inputs

_FARTHEST_STEP = 64
_MOST_GROWTH = 4  # of one size


def dynamic_sizes(program: Program, nodes: Iterable[Node]) -> list[sympy.Basic]:
    types = leaves([type_of(node) for node in nodes])
    found = {expression_of(s) for t in types for s in t.shape if not is_fixed(s)}
    return sorted(set(map(program.sizes.current, found)), key=str)


def shown_blobs(program: Program, examples: Sequence[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    """The examples, with a second one nearby if theirs agree in a size that can vary.

    The padding up to a multiple of 8 is such a size, for examples of length 16 and 32.
    """
    blobs: list[Sequence[Tensor]] = [blob_inputs(program, inputs) for inputs in examples]
    if len(examples) == 1:
        return blobs
    first, second = (program.sizes.bind([x.shape for x in inputs]) for inputs in examples)
    sizes = dynamic_sizes(program, program.live_nodes())
    at_first = {size: substitute(size, first) for size in sizes}

    def frozen(binding: Binding) -> set[sympy.Basic]:
        values = {size: substitute(size, binding) for size in sizes}
        is_usable = min(values.values(), default=1) > 0
        return {size for size in sizes if not is_usable or values[size] == at_first[size]}

    best: Binding = second
    fewest = frozen(second)
    for binding in _nearby(first, second):
        if fewest and (left := frozen(binding)) < fewest and not program.sizes.violated(binding):
            best, fewest = binding, left
    if best is not second:
        shapes = [program.sizes.resolve(type_of(node).shape, best) for node in program.inputs]
        blobs[1] = blob_inputs(program, list(map(Tensor.new_zeros, examples[1], shapes)))
    return blobs


def _nearby(first: Binding, second: Binding) -> Iterator[Binding]:
    """Smaller sizes come first, because pnnx runs the model on them."""
    larger = {symbol: max(size, first[symbol]) for symbol, size in second.items()}
    for moved in (larger, *([symbol] for symbol in larger if len(larger) > 1)):
        for step in (*range(-1, -_FARTHEST_STEP, -1), *range(1, _FARTHEST_STEP)):
            if all(1 < larger[s] + step <= _MOST_GROWTH * larger[s] for s in moved):
                yield larger | {symbol: larger[symbol] + step for symbol in moved}
