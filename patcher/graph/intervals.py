"""Bounds on the values of a captured graph, which hold for every input."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch.fx import Node

from patcher.graph.exactness import is_float
from patcher.graph.ir import Program, constant_of, family_of, leaves, type_of
from patcher.graph.operators import named_arguments
from patcher.graph.sizes import Binding, expression_of, substitute
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.graph.views import KEEP_ORDER

aten = torch.ops.aten

Interval = tuple[float, float]

EXACT = 1 << 24  # float32 holds every integer up to this
_ROOM = EXACT // 2
ANYTHING: Interval = -math.inf, math.inf

# These only move or pick the values of their first operand.
MOVE = KEEP_ORDER | {
    aten._to_copy, aten.clone, aten.expand, aten.expand_as, aten.flip, aten.permute, aten.repeat,
    aten.roll, aten.t, aten.tile, aten.to, aten.transpose, aten.type_as,
}  # fmt: skip
PICK = {
    aten.amax, aten.amin, aten.chunk, aten.gather, aten.index, aten.index_select, aten.narrow,
    aten.repeat_interleave, aten.select, aten.slice, aten.split, aten.split_with_sizes, aten.unbind,
}  # fmt: skip
MAY_GROW = {
    aten.__lshift__, aten.add, aten.bitwise_left_shift, aten.bmm, aten.cumprod, aten.cumsum,
    aten.matmul, aten.mm, aten.mul, aten.pow, aten.prod, aten.rsub, aten.square, aten.sub, aten.sum,
}  # fmt: skip
_FILLED = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.scalar_tensor), None),
}  # with this value, or else with their last argument
_GIVE_PLACES = {aten.argmax, aten.argmin, aten.argsort}
_GIVE_VALUES_AND_PLACES = {aten.kthvalue, aten.max, aten.median, aten.min, aten.sort, aten.topk}


class Intervals:
    """At one choice of the dynamic sizes. `inputs` has what is known of the inputs."""

    def __init__(
        self,
        program: Program,
        binding: Binding,
        inputs: Mapping[Node, Interval],
        nodes: Sequence[Node] = (),
    ) -> None:
        self._sizes, self._binding = program.sizes, binding
        self._known: dict[Node, Interval] = {}
        self.may_overflow: list[Node] = []
        from_floats: set[Node] = set()  # integers of any size, which a division cannot take
        for node in nodes or program.live_nodes():
            if constant_of(node) is not None:
                continue
            low, high = inputs.get(node) or self._of_call(node)
            if is_integer(node) and not -EXACT <= low <= high <= EXACT:
                if family_of(node) in MAY_GROW:
                    self.may_overflow.append(node)
                # What is cast from a float is exact at any size, and is given room for an offset.
                room = _ROOM if family_of(node) in MOVE else EXACT
                low, high = max(low, -room), min(high, room)
            if is_integer(node) and max(-low, high) >= _ROOM:
                operands = node.all_input_nodes
                if any(x in from_floats or is_float(x) for x in operands):
                    from_floats.add(node)
            if _is_whole_division(node) and node.args[0] in from_floats:
                self.may_overflow.append(node.all_input_nodes[0])
            self._known[node] = _within_dtype(node, low, high)

    def of(self, operand: Any) -> Interval:
        if not isinstance(operand, Node):
            return ANYTHING if operand is None else (self.number(operand),) * 2
        if (value := constant_of(operand)) is None:
            return self._known[operand]
        is_plain = value.numel() > 0 and not value.is_complex()
        return (float(value.min()), float(value.max())) if is_plain else ANYTHING

    def number(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return substitute(self._sizes.current(expression_of(value)), self._binding)
        return abs(value) if isinstance(value, complex) else value

    def _length(self, node: Node, dim: Any) -> int:
        shape = [self.number(size) for size in type_of(node).shape] or [1]
        dims = range(len(shape)) if dim in (None, []) else leaves(dim)
        return math.prod(shape[axis] for axis in dims)

    def _of_call(self, node: Node) -> Interval:
        family, args = family_of(node), node.args
        if node.op == "placeholder" or (family is None and not args):
            return ANYTHING
        if family is None:  # one result of several
            call: Any = args[0]
            if family_of(call) in _GIVE_VALUES_AND_PLACES and args[1] == 1:
                return 0, self._length(call.args[0], _dim_of(call, -1)) - 1
            return (
                self._known[call] if family_of(call) in PICK | _GIVE_VALUES_AND_PLACES else ANYTHING
            )
        if family in MOVE or family in PICK:
            return self.of(args[0])
        if family in _FILLED:
            return self.of(args[-1] if _FILLED[family] is None else _FILLED[family])
        if family is aten.searchsorted:
            return 0, self._length(args[0], -1)  # type: ignore[arg-type]
        if family in (aten.pad, aten.constant_pad_nd):
            filler = named_arguments(node.target, args, node.kwargs)["value"] or 0
            return min(*self.of(args[0]), filler), max(*self.of(args[0]), filler)
        if family in _GIVE_PLACES:
            dim = _dim_of(node, -1 if family is aten.argsort else None)
            return 0, self._length(args[0], dim) - 1  # type: ignore[arg-type]
        if family in (aten.sum, aten.cumsum):
            terms = self._length(args[0], _dim_of(node, None))  # type: ignore[arg-type]
            return _corners(lambda x, n: x * n, self.of(args[0]), (1, terms))
        if family is aten.arange:
            bounds = [self.number(bound) for bound in ((0, *args) if len(args) == 1 else args[:2])]
            return bounds[0], bounds[1] - (1 if is_integer(node) and len(args) < 3 else 0)
        if family in (aten.cat, aten.stack, aten.where, aten.masked_fill, *_GIVE_VALUES_AND_PLACES):
            sides = {
                aten.where: args[1:],
                aten.masked_fill: args[::2],
                aten.max: args,
                aten.min: args,
            }
            is_single = isinstance(type_of(node), TensorType)
            operands = leaves(sides.get(family, args[0]) if is_single else args[0])
            ends = [end for operand in operands for end in self.of(operand)]
            return min(ends), max(ends)
        rule = ARITHMETIC.get(family)
        if family is aten.div and node.kwargs.get("rounding_mode"):
            rule = ARITHMETIC[aten.floor_divide]
        if rule is None or node.kwargs.keys() - {"rounding_mode"}:
            return ANYTHING
        return rule(*map(self.of, args))


def is_integer(node: Node) -> bool:
    dtype = getattr(type_of(node), "dtype", torch.float32)
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _is_whole_division(node: Node) -> bool:
    divides = family_of(node) in (aten.floor_divide, aten.fmod, aten.remainder, aten.div)
    return divides and is_integer(node)


def _dim_of(call: Node, default: int | None) -> Any:
    place = 2 if family_of(call) in (aten.topk, aten.kthvalue) else 1
    dim = call.args[place] if len(call.args) > place else call.kwargs.get("dim", default)
    return default if isinstance(dim, bool) else dim


def _within_dtype(node: Node, low: float, high: float) -> Interval:
    if getattr(type_of(node), "dtype", None) == torch.bool:
        return 0, 1
    if not is_integer(node):
        return ANYTHING if math.isnan(low + 0.0) or math.isnan(high + 0.0) else (low, high)
    limits = torch.iinfo(type_of(node).dtype)
    if limits.min <= low <= high <= limits.max:
        return math.trunc(low), math.trunc(high)
    return max(limits.min, -EXACT), min(limits.max, EXACT)  # it wraps


def _corners(function: Callable[..., float], *operands: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    values = [function(*corner) for corner in product(*operands)]
    return ANYTHING if any(map(math.isnan, values)) else (min(values), max(values))


def _quotient(a: Interval, b: Interval) -> Interval:
    return _corners(lambda x, y: x / y, a, b) if b[0] > 0 else ANYTHING


def _rounded(a: Interval) -> Interval:
    return (math.floor(a[0]), math.ceil(a[1])) if math.isfinite(a[1] - a[0]) else ANYTHING


def _floored(a: Interval) -> Interval:
    return (math.floor(a[0]), math.floor(a[1])) if math.isfinite(a[1] - a[0]) else ANYTHING


def _floor_quotient(a: Interval, b: Interval) -> Interval:
    quotient = _quotient(a, b)
    return _floored(quotient) if quotient[0] >= 0 else _rounded(quotient)


def _remainder(a: Interval, b: Interval) -> Interval:
    """Of whole numbers, as all that matter here are."""
    return (0, math.nextafter(b[1], 0)) if b[0] > 0 else ANYTHING


def _clamp(a: Interval, least: Interval = ANYTHING, most: Interval = ANYTHING) -> Interval:
    a = a if least == ANYTHING else _corners(max, a, least)
    return a if most == ANYTHING else _corners(min, a, most)


ARITHMETIC: dict[Any, Callable[..., Interval]] = {
    aten.abs: lambda a: (0, max(-a[0], a[1])),
    aten.add: lambda a, b, times=(1, 1): _corners(lambda x, y, k: x + k * y, a, b, times),
    aten.sub: lambda a, b, times=(1, 1): _corners(lambda x, y, k: x - k * y, a, b, times),
    aten.rsub: lambda a, b, times=(1, 1): _corners(lambda x, y, k: y - k * x, a, b, times),
    aten.mul: lambda a, b: _corners(lambda x, y: x * y, a, b),
    aten.neg: lambda a: (-a[1], -a[0]),
    aten.div: _quotient,
    aten.floor_divide: _floor_quotient,
    aten.remainder: _remainder,
    aten.clamp: _clamp,
    aten.clip: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda a, most: _clamp(a, most=most),
    aten.maximum: lambda a, b: _corners(max, a, b),
    aten.minimum: lambda a, b: _corners(min, a, b),
    aten.relu: lambda a: _clamp(a, (0, 0)),
    aten.floor: _floored,
    **dict.fromkeys((aten.ceil, aten.round, aten.trunc), lambda a, *_: _rounded(a)),
    **dict.fromkeys((aten.sigmoid, aten.softmax), lambda *_: (0, 1)),
    **dict.fromkeys((aten.cos, aten.sign, aten.sin, aten.tanh), lambda *_: (-1, 1)),
}
