"""A path as a plain list of operations, with nothing dead in it.

An operand is a `Value`, a formula of symbols, or a literal.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from patcher.capture.pipelines.path import Path
from patcher.graph.claims import ASSUME
from patcher.graph.exactness import families
from patcher.graph.host_calls import (
    AS_HOST_FUNCTION,
    DEFINES,
    END,
    ON_HOST,
    ROUND,
    SCOPE,
    HostCall,
    ModuleCall,
)
from patcher.graph.ir import constant_of, leaves, map_leaves, origin_of, type_of
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import example_of
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.report.findings import Origin
from patcher.runtime.digests import digest
from patcher.torch_private import expression_as_made, storage_key

aten = torch.ops.aten

_KEEP_VALUES = families(
    "alias clone contiguous detach expand lift_fresh reshape slice to _to_copy type_as view"
)
_CUTS, _MANY_PIECES = ("unbind", "split", "chunk"), 7
_ALWAYS_RUN = "require", "draw", ROUND, END  # a draw moves the noise on, whether it is used or not


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]  # of numbers and formulas
    dtype: torch.dtype
    constant: Tensor | None = None
    name: str = ""  # of the argument that it is


@dataclass(eq=False)
class Op:
    target: Any  # an operator, or a `HostCall`
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    gives: list[Any] = field(default_factory=list)  # values or symbols
    origin: Origin = field(default_factory=Origin)
    scope: tuple[ModuleCall, ...] = ()
    rows: int = 0  # of its first result in the example, were that a matrix

    def __post_init__(self) -> None:
        self.operands = [*leaves((self.args, self.kwargs))]

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.target, HostCall)

    @property
    def name(self) -> str:
        return self.target.function if self.is_on_host else self.target.overloadpacket.__name__

    def reads(self) -> Iterator[Any]:
        """The values and the symbols."""
        for operand in self.operands:
            if isinstance(operand, Value):
                yield operand
            elif isinstance(operand, sympy.Basic):
                yield from operand.free_symbols

    def on_host(self) -> "Op":
        function, operands_of = AS_HOST_FUNCTION[self.name]
        given, result = named_arguments(self.target, self.args, self.kwargs), self.gives[0]
        joins = function in ("concat", "stack")
        call = HostCall(function, (dtype_name(result.dtype),) if joins else ())
        return replace(self, target=call, args=(*operands_of(given, len(result.shape)),), kwargs={})


@dataclass(frozen=True)
class Tape:
    ops: list[Op]  # the last one takes the outputs


class Constants:
    """Equal constants are one `Value`, in whichever path they are and however they were made."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, tuple[Tensor, Value]] = {}
        self._by_content: dict[Hashable, Value] = {}

    def value_of(self, x: Tensor) -> Value:
        place = storage_key(x), x.storage_offset(), x.stride(), x.shape, x.dtype
        if place not in self._by_place:
            flat = x.resolve_conj().resolve_neg().flatten()
            flat = flat if flat.stride() == (1,) else torch.empty_like(flat).copy_(flat)
            key = x.shape, x.dtype, digest(flat.view(torch.uint8).numpy() if x.numel() else b"")
            known = self._by_content.setdefault(key, Value(tuple(x.shape), x.dtype, x))
            self._by_place[place] = x, known
        return self._by_place[place][1]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tape_of(path: Path, constants: Constants, needs_a_graph: bool) -> Tape:
    """If the host does all the work and a graph is needed, one copies the first output."""
    *ops, end = _live(_Reader(path, constants).ops())
    if needs_a_graph and all(op.is_on_host for op in ops) and end.args[0].constant is None:
        (first, *others), copy = end.args, replace(end.args[0], name="")
        ops.append(Op(aten.maximum.default, (first, first), gives=[copy]))
        end = replace(end, args=(copy, *others))
    return Tape([*ops, end])


class _Reader:
    def __init__(self, path: Path, constants: Constants) -> None:
        self._path, self._constants, self._sizes = path, constants, path.program.sizes
        self._values: dict[Node, Any] = {}
        self._makers: dict[Value, Op] = {}
        self._pieces: dict[Value, Op] = {}  # each is cut when it is first read
        self._defined: set[sympy.Symbol] = set()

    def ops(self) -> list[Op]:
        """What follows from numbers alone comes as early as it can, where it cuts no graph."""
        path, program = self._path, self._path.program
        for node, name in zip(program.inputs, path.names, strict=True):
            self._values[node] = replace(self._value(type_of(node)), name=name)
        given = {x.name: x for x in self._values.values()}
        ops = [Op(HostCall("same"), (given[name],), gives=[x]) for x, name in path.floats.items()]
        ops += [
            Op(HostCall("size"), (given[path.names[place]], axis), gives=[symbol])
            for (place, axis), symbol in self._sizes.symbols.items()
        ]
        self._defined.update(symbol for op in ops for symbol in op.gives)
        for op in filter(None, map(self._op, program.graph.nodes)):
            if op.name in _CUTS and len(op.gives) >= _MANY_PIECES:
                ops += (self._pieces.pop(x) for x in op.reads() if x in self._pieces)
                self._pieces |= _pieces_of(op)
            else:
                ops += [*(self._pieces.pop(x) for x in op.reads() if x in self._pieces), op]
        ops += self._pieces.values()
        outputs = [self._values[node] for node in program.outputs]
        pure = [op for op in ops if op.name == "length"]
        pure += [
            Op(HostCall("require", claim=claim.text), (condition,), origin=claim.origin)
            for condition, claim in reversed(path.conditions.items())
        ]
        ops = [op for op in ops if op.name != "length"]
        return [*_with_early(ops, pure), Op(HostCall("same"), (*outputs,))]

    def _op(self, node: Node) -> Op | None:
        if (constant := constant_of(node)) is not None:
            self._values[node] = self._constants.value_of(constant)
        elif node.target is operator.getitem:
            self._values[node] = self._values[node.all_input_nodes[0]][node.args[1]]
        elif node.op == "call_function":
            args, kwargs = map_leaves(SYMBOLIC, self._number, (node.args, node.kwargs))
            args, kwargs = map_leaves(Node, self._values.__getitem__, (args, kwargs))
            self._values[node] = made = map_leaves(TensorType, self._value, type_of(node))
            gives = node.meta.get(DEFINES, [*leaves(made)])
            self._defined.update(node.meta.get(DEFINES, ()))
            op = Op(node.target, args, kwargs, gives, origin_of(node), node.meta[SCOPE])
            if not op.is_on_host and (same := self._same_value(op)):
                self._values[node] = same
                return None
            if first := next(leaves(type_of(node))):
                op.rows = math.prod(map(example_of, first.shape))
            self._makers |= dict.fromkeys(gives, op)
            return self._on_host(op) if node.meta.get(ON_HOST) and not op.is_on_host else op
        return None

    def _on_host(self, op: Op) -> Op:
        """The host broadcasts and casts what it puts, so that needs no copy before it."""
        maker = self._makers.get(op.args[1]) if op.name.endswith("_scatter") else None
        if maker and maker.target is aten.copy.default:
            op = replace(op, args=(op.args[0], maker.args[1], *op.args[2:]))
        return op.on_host()

    def _same_value(self, op: Op) -> Value | None:
        """An earlier value that the result equals."""
        family, (result, *_) = op.target.overloadpacket, op.gives
        if family is aten.slice and op.args[2:3] not in ((), (0,), (None,)):
            return None
        if family is aten.select:
            return self._row_written(op)
        is_copy = family in (aten.copy, aten.slice_scatter)
        is_idle = "dropout" in op.name and not op.args[-1]
        if not (family in _KEEP_VALUES or is_copy or (is_idle and len(op.args) == 3)):
            return None
        source = op.args[is_copy]
        is_alike = isinstance(source, Value) and source.dtype == result.dtype
        return source if is_alike and source.shape == result.shape else None

    def _row_written(self, op: Op) -> Value | None:
        """A solver writes each step to a row of its trajectory, of which few are read."""
        source, axis, row = op.args
        while (maker := self._makers.get(source)) and maker.target is aten.select_scatter.default:
            size, (source, value, *place) = source.shape[axis], maker.args
            if not all(isinstance(n, int) for n in (size, row, *place)) or place[0] != axis:
                return None
            if place[1] % size == row % size:
                return value if value.shape == op.gives[0].shape else None
        return None

    def _value(self, tensor_type: TensorType) -> Value:
        return Value(tuple(self._number(n, True) for n in tensor_type.shape), tensor_type.dtype)

    def _number(self, number: Any, is_only_compared: bool = False) -> Any:
        """In its simplest form, unless that has a symbol which the host has yet to find."""
        if not isinstance(number, SYMBOLIC):
            return number
        simplest = self._sizes.current(as_made := expression_as_made(number))
        if not simplest.free_symbols:
            return example_of(number)
        return simplest if is_only_compared or simplest.free_symbols <= self._defined else as_made


def _pieces_of(op: Op) -> dict[Value, Op]:
    """A loop over them is then one over slices, which can be rolled."""
    axis, pieces, start = named_arguments(op.target, op.args, op.kwargs)["dim"], {}, 0
    for number, piece in enumerate(op.gives):
        if op.name == "unbind":
            target, place = aten.select.int, [number]
        else:
            target, place = aten.slice.Tensor, [start, start := start + piece.shape[axis]]
        pieces[piece] = replace(
            op, target=target, args=(op.args[0], axis, *place), kwargs={}, gives=[piece]
        )
    return pieces


def _with_early(ops: list[Op], pure: list[Op]) -> Iterator[Op]:
    """Each of `pure` comes right after the last of the symbols that it reads."""
    missing, waiting = {op: set(op.reads()) for op in pure}, defaultdict(list)
    for op in pure:
        for symbol in missing[op]:
            waiting[symbol].append(op)

    def with_followers(op: Op) -> Iterator[Op]:
        yield op
        for symbol in op.gives:
            for follower in waiting.pop(symbol, ()):
                missing[follower].remove(symbol)
                if not missing[follower]:
                    yield from with_followers(follower)

    for op in ops:
        yield from with_followers(op)


def _live(ops: list[Op]) -> list[Op]:
    needed, live = set[Any](), list[Op]()
    for op in reversed(ops):
        is_root = not live or op.target is ASSUME or (op.is_on_host and op.name in _ALWAYS_RUN)
        if is_root or not needed.isdisjoint(op.gives):
            live.append(op)
            needed.update(op.reads())
    return live[::-1]
