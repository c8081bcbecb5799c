"""What a captured graph takes for granted about integers: that they are exact, and in range."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.claims import claims_of
from patcher.graph.intervals import EXACT, MOVE, PICK, Interval, Intervals, is_integer
from patcher.graph.ir import Program, family_of, origin_of, type_of
from patcher.graph.sizes import is_fixed
from patcher.report.findings import Origin
from patcher.sources.subject import Subject, shapes_of

aten = torch.ops.aten

_LONG_SIZE, _GROWTH = 4096, 16  # bounds are also worked out at sizes far beyond the examples


@dataclass(frozen=True)
class Assumption:
    claim: str  # as in "the files assume that ..."
    origin: Origin
    operands: Sequence[Node]
    is_broken: Callable[..., Tensor]  # of the operands; true anywhere if the claim is false


@dataclass(frozen=True)
class _Lookup:
    node: Node
    index: Node
    size: Any
    may_be_negative: bool

    def valid(self, size: Any) -> tuple[Any, Any]:
        return -size if self.may_be_negative else 0, size - 1


def input_ranges(program: Program) -> dict[Node, tuple[int, int]]:
    """Of each input that indexes tables as it is. The loader checks these with no guard."""
    lookups, ranges = [x for x in _lookups(program) if is_fixed(x.size)], {}
    for node in program.inputs:
        whole = [x.valid(int(x.size)) for x in lookups if _source(x.index, MOVE) is node]
        parts = [x for x in lookups if _source(x.index, MOVE | PICK) is node]
        if whole:
            ranges[node] = max(low for low, _ in whole), min(high for _, high in whole)
        elif parts and _is_only_embedded(node):
            ranges[node] = 0, max(int(x.size) for x in parts) - 1
    return ranges


def claimed_assumptions(program: Program) -> list[Assumption]:
    return [
        Assumption(str(node.args[1]), origin_of(node), node.all_input_nodes, torch.logical_not)
        for node in claims_of(program)
    ]


def integer_assumptions(program: Program, subject: Subject) -> list[Assumption]:
    """Those that cannot be proved. Values that follow from sizes alone are the sizes' concern."""
    varying = set(program.inputs)
    for node in program.live_nodes():
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    if not any(map(is_integer, varying)):
        return []
    ranges = input_ranges(program)
    known: dict[Node, Interval] = {**_masks(program, subject), **ranges}
    bindings = [program.sizes.bind(shapes_of(example)) for example in subject.examples[:2]]
    if bindings[0]:
        bindings.append({s: max(_GROWTH * size, _LONG_SIZE) for s, size in bindings[0].items()})
    bounds = [Intervals(program, binding, known) for binding in bindings]

    def may_miss(lookup: _Lookup) -> bool:
        source = _source(lookup.index, MOVE | PICK)
        if source in ranges and _is_only_embedded(source):  # a guard could not read its int32 bits
            return False
        pairs = ((each.of(lookup.index), lookup.valid(each.number(lookup.size))) for each in bounds)
        return any(low < least or high > most for (low, high), (least, most) in pairs)

    overflows = dict.fromkeys(node for each in bounds for node in each.may_overflow)
    return [
        *(
            Assumption(f"an integer stays below {EXACT:,}", origin_of(node), [node], _is_inexact)
            for node in overflows
            if node in varying
        ),
        *(
            Assumption(
                "an index stays inside its table", origin_of(x.node), [x.index], partial(_misses, x)
            )
            for x in _lookups(program)
            if x.index in varying and may_miss(x)
        ),
    ]


def _is_inexact(x: Tensor) -> Tensor:
    return x.abs() >= EXACT


def _misses(lookup: _Lookup, index: Tensor) -> Tensor:
    least, most = lookup.valid(lookup.size)
    return (index < least) | (index > most)


def _masks(program: Program, subject: Subject) -> dict[Node, Interval]:
    rows = zip(program.inputs, subject.names, subject.examples[0], strict=True)
    return {n: (0, 1) for n, name, x in rows if "mask" in name and ((x == 0) | (x == 1)).all()}


def _lookups(program: Program) -> Iterator[_Lookup]:
    for node in program.live_nodes():
        family, args = family_of(node), list[Any](node.args)
        if family in (aten.embedding, aten.embedding_bag, aten._embedding_bag):
            yield _Lookup(node, args[1], type_of(args[0]).shape[0], False)
        elif family in _ALONG_AN_AXIS and type_of(args[0]).shape:
            yield _Lookup(node, args[2], type_of(args[0]).shape[args[1]], False)
        elif family is aten.index_fill and type_of(args[0]).shape:
            yield _Lookup(node, args[2], type_of(args[0]).shape[args[1]], True)
        elif family in (aten.take, aten.put):
            yield _Lookup(node, args[1], math.prod(type_of(args[0]).shape), True)
        elif family is aten.one_hot and len(args) > 1:
            yield _Lookup(node, args[0], args[1], False)
        elif family in (aten.index, aten.index_put) and all(
            x is None or is_integer(x) for x in args[1]
        ):
            pairs = zip(args[1], type_of(args[0]).shape, strict=False)
            yield from (_Lookup(node, index, size, True) for index, size in pairs if index)


_ALONG_AN_AXIS = {
    aten.gather, aten.index_add, aten.index_copy, aten.index_select, aten.scatter,
    aten.scatter_add, aten.scatter_reduce,
}  # fmt: skip


def _source(node: Node, through: set[Any]) -> Node:
    while family_of(node) in through and is_integer(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def _is_only_embedded(node: Node) -> bool:
    return all(
        family_of(user) is aten.embedding
        or (family_of(user) in MOVE | {aten.slice, aten.select} and _is_only_embedded(user))
        for user in node.users
    )
