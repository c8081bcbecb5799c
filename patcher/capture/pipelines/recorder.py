"""Records a pipeline on fake tensors. Each number that the host finds is a symbol."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from patcher.capture.model_recorder import ModelRecorder
from patcher.capture.pipelines.hosted import hosted_result
from patcher.capture.size_numbers import ON_NUMBERS, as_size_formula
from patcher.errors import ExportError
from patcher.graph.builder import GraphBuilder
from patcher.graph.claims import assume
from patcher.graph.evaluate import Evaluator
from patcher.graph.host_calls import DEFINES, ON_HOST, SCOPE, Claim, HostCall, ModuleCall
from patcher.graph.intervals import is_integer
from patcher.graph.ir import ancestors, constant_of, family_of, leaves, map_leaves
from patcher.graph.operators import READ_VALUES, is_sized_by_values
from patcher.graph.recorder import Args, Kwargs
from patcher.graph.sizes import SizeAssumption, Sizes, expression_of, is_empty, is_fixed, substitute
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.graph.views import View
from patcher.report.findings import Finding
from patcher.sources.subject import shapes_of
from patcher.torch_private import OpOverload, without_modes

aten = torch.ops.aten

ROUNDS = "rounds"  # in a node's meta: the loops that it is inside, each with the round's number

# They read only the shape and the dtype of their operand.
_FILLS = {
    aten.empty_like, aten.full_like, aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros,
    aten.ones_like, aten.zeros_like,
}  # fmt: skip
_UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_ON_FLOATS = {
    x: ON_NUMBERS[x]
    for x in ["abs", "add", "div", "ge", "gt", "le", "lt", "mul", "neg", "rsub", "sub"]
}
_ON_FLOATS |= {"eq": sympy.Eq, "ne": sympy.Ne}


class _Builder(GraphBuilder):
    scope: tuple[ModuleCall, ...] = ()
    rounds: tuple[tuple[object, int], ...] = ()

    def _annotate(self, node: Node, types: Any) -> Node:
        node.meta |= {SCOPE: self.scope, ROUNDS: self.rounds}
        return super()._annotate(node, types)


class PipelineRecorder(ModelRecorder):
    """In the `open_files`, an integer that Python reads is a symbol. Elsewhere it is frozen."""

    builder: _Builder
    is_for_small_counts = False

    def __init__(
        self, locate: Any, sizes: Sizes, example: Sequence[Tensor], open_files: Collection[str]
    ) -> None:
        super().__init__(_Builder(locate), sizes, example, fake=True)
        self._open_files, self._evaluator = open_files, Evaluator(self.program, example)
        self.counts: set[sympy.Symbol] = set()  # the sizes that follow values
        self.numbers: set[sympy.Symbol] = set()  # those that were read, and the indices of loops
        self.of_rounds: set[sympy.Symbol] = set()  # those of them that belong to a round
        self.labels: dict[sympy.Symbol, str] = {}
        self.floats: dict[Node, sympy.Symbol] = {}  # the arguments that may take any value
        self.steering: set[str] = set()  # those of them that Python has read
        self.small_cases: set[sympy.Basic] = set()  # among the conditions
        self.asked: set[sympy.Basic] = set()  # the same
        self.guards: list[Claim] = []
        self.traps: dict[int, Tensor] = {}  # that stand for further rounds in a list, by id
        self._known: dict[Hashable, Any] = {}
        self._depth = 0  # of our own work, in which a question about a count is not the model's

    @property
    def is_open_here(self) -> bool:
        file = self.builder.locate().file
        return file in self._open_files or not file.endswith(".py")  # a saved file has no branches

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For the calls of modules, and for what the model asks about counts."""
        answer, builder = torch.SymBool.__bool__, self.builder

        def ask(question: Any) -> bool:
            condition = expression_of(question)
            if not self._depth and self.builder.locate().source.startswith(
                ("if ", "elif ", "while ")
            ):
                self.asked |= {condition, ~condition}
            if self._depth or not self.bears(self.counts, question):
                return answer(question)
            self.require(condition if (value := self.true(question)) else ~condition)
            return value

        def enter(module: nn.Module, *_: Any) -> None:
            builder.scope += (ModuleCall(module),)

        def leave(*_: Any) -> None:
            builder.scope = builder.scope[:-1]

        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            patch.object(torch.SymBool, "__bool__", ask),
        ):
            yield

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        self._depth += 1
        try:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._depth -= 1
        # Whatever the memory held would otherwise be stored.
        return (
            result.zero_() if op.overloadpacket in _UNFILLED and not self.varies(result) else result
        )

    def call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        family = op.overloadpacket
        if family in READ_VALUES:
            return self._read(op, args, kwargs)
        if family in _FILLS and not self.varies(args[1:]):
            shape = args[0].shape if family.__name__.endswith("like") else ()
            if is_fixed(*shape):
                return op(torch.empty([*map(int, shape)], dtype=args[0].dtype), *args[1:], **kwargs)
        if op in (aten.add.Tensor, aten.sub.Tensor) and kwargs.get("alpha", 1) != 1:
            with self:  # only an operand can differ from round to round
                return family(args[0], args[1] * kwargs["alpha"])
        if (result := hosted_result(self, op, args, kwargs)) is None:
            if is_sized_by_values(op, args, self.varies):
                why = "the size of its result follows the values, and the runtime cannot compute it"
                self.refuse("unsupported-op", f"{family} cannot be converted to ncnn", why)
            result = super().call(op, args, kwargs)
        return _real_if_empty(result) if isinstance(result, Tensor) else result

    def tracked_node(self, tensor: Tensor) -> Node | None:
        if id(tensor) in self.traps:
            self.refuse_list()
        return super().tracked_node(tensor)

    def on_host(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        node_args, node_kwargs = map_leaves(Tensor, self.node, (args, kwargs))
        nodes = self.record(op, node_args, node_kwargs, types)
        (nodes if isinstance(nodes, Node) else nodes[0].args[0]).meta[ON_HOST] = True
        results = self._fakes(types, nodes)
        if op.is_view:
            parent = args[0]
            self._views[results] = View(
                parent, op, args[1:], kwargs, None, self.tracked_node(parent)
            )
        return results

    def made_by_host(self, call: HostCall, operands: Sequence[Any], types: Any) -> Any:
        nodes = self.builder.call(call, map_leaves(Tensor, self.node, operands), {}, types)
        (nodes if isinstance(nodes, Node) else nodes[0].args[0]).meta[ON_HOST] = True
        return self._fakes(types, nodes)

    def latest_result(self) -> Node:
        """The first result of the last call, which is tracked even if it is empty."""
        call = next(x for x in reversed(self.program.graph.nodes) if x.meta.get(ON_HOST))
        return call if isinstance(call.meta["type"], TensorType) else next(iter(call.users))

    def tracked(self) -> list[tuple[Tensor, Node]]:
        return [*self._nodes.items()]

    def is_from_host(self, tensor: Tensor) -> bool:
        node: Any = self.tracked_node(tensor)
        is_one_of_several = node and not family_of(node) and node.all_input_nodes
        return bool(node) and any(
            x.meta.get(ON_HOST)
            for x in (node, *(node.all_input_nodes if is_one_of_several else ()))
        )

    def define(self, symbols: Sequence[Any], function: str, *operands: Any) -> None:
        """The host computes these numbers here."""
        nodes = map_leaves(Tensor, self.node, operands)
        node = self.builder.call(HostCall(function), nodes, {}, None)
        node.meta[DEFINES] = [*map(expression_of, symbols)]

    def new_count(self, value: int, label: str = "a count") -> Any:
        size = self.sizes.new_count(max(value, 2))  # PyTorch takes 0 and 1 for special cases
        return self._noted(size, value, label, self.counts)

    def new_number(self, value: int, label: str) -> Any:
        number = self._noted(self.sizes.new_number(value), value, label, self.numbers)
        self.of_rounds.update([expression_of(number)] if self.builder.rounds else ())
        return number

    def as_size(self, count: Any) -> Any:
        """On a path for small counts, one of 0 or 1 outside any loop is a plain number."""
        if (value := self.true(count)) > 1 or self.builder.rounds or not self.is_for_small_counts:
            return count
        self.require(sympy.Eq(expression_of(count), value), is_small_case=True)
        return value

    def count_of(self, mask: Tensor) -> Any:
        if (key := self.node(mask)) not in self._known:
            count = self.new_count(int(self.real(mask).count_nonzero()))
            self.define([count], "count", mask)
            self._known[key] = self.as_size(count)
        return self._known[key]

    def length_of(self, *size_and_bounds: Any) -> Any:
        """Of a slice."""
        key = tuple(x if x is None else expression_of(x) for x in size_and_bounds)
        if key not in self._known:
            size, *bounds = map_leaves(SYMBOLIC, self.true, size_and_bounds)
            length = self.new_count(len(range(size)[slice(*bounds)]), "the length of a slice")
            self.define([length], "length", *size_and_bounds)
            self._known[key] = length
        return self._known[key]

    def numbers_in(self, tensor: Tensor) -> list[Any]:
        """A symbol for each element of an integer tensor."""
        if (key := ("read", self.node(tensor))) not in self._known:
            values = self.real(tensor).flatten().tolist()
            origin = self.builder.locate()
            label = f"(the integer that {origin.location or origin.place or 'Python'} reads)"
            self._known[key] = [self.new_number(x, label) for x in values]
            self.define(self._known[key], "read", tensor)
        return self._known[key]

    def require(self, condition: sympy.Basic, is_small_case: bool = False) -> None:
        self.sizes.conditions.append(SizeAssumption(condition, self.builder.locate()))
        self.small_cases |= {condition} if is_small_case else set()
        self.asked |= (
            {condition} if is_small_case or condition.has(*self.floats.values()) else set()
        )

    def bears(self, symbols: set[sympy.Symbol], numbers: Any) -> bool:
        found = (expression_of(x).free_symbols for x in leaves(numbers) if isinstance(x, SYMBOLIC))
        return any(not symbols.isdisjoint(each) for each in found)

    def true(self, number: Any) -> Any:
        """Its value in the example, which the hint of a small count is not."""
        return substitute(expression_of(number), self.sizes.bind(shapes_of(self._example)))

    def real(self, tensor: Tensor) -> Tensor:
        node = self.tracked_node(tensor)
        with without_modes():
            return self._evaluator.value_of(node) if node else tensor

    def for_real(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = map_leaves(
            SYMBOLIC, self.true, map_leaves(Tensor, self.real, (args, kwargs))
        )
        with without_modes():
            return op(*args, **kwargs)

    def freeze(self, tensor: Tensor) -> Tensor:
        self._note_steering([tensor])
        with without_modes():
            value = self.real(tensor).clone()
            self._guard(lambda: tensor == value, "a Python value", value.tolist())
        return value

    def refuse(self, code: str, message: str, why: str = "", advice: str = "") -> NoReturn:
        origin = self.builder.locate()
        raise ExportError([Finding(code, message, origin=origin, why=why, next=advice)])

    def refuse_list(self) -> NoReturn:
        self.refuse(
            "loop",
            "a list that grows with a loop's count is used in a way that the files cannot follow",
            "its length varies, so it can only be counted, added up or joined, as a whole",
            "give the whole list to torch.cat or torch.stack, and work on the result",
        )

    def _read(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        x, node, is_truth = args[0], self.node(args[0]), op is aten.is_nonzero.default
        if len(args) == 1:
            if (size := as_size_formula(node)) is not None:
                return bool(size) if is_truth else size
            if is_integer(node) and not is_truth and (self.is_open_here or self.builder.rounds):
                return self.numbers_in(x)[0]
        value = self.for_real(op, args, kwargs)
        if (
            len(args) == 1
            and isinstance(value, bool)
            and (asked := self._of_floats(node)) is not None
        ):
            asked = asked if asked.is_Relational else sympy.Ne(asked, 0)
            self.require(asked if value else ~asked)
            return value
        self._note_steering(args)
        if len(args) == 1:
            holds = (lambda: x.bool() == value) if isinstance(value, bool) else (lambda: x == value)
        elif op.overloadpacket is aten.equal and x.shape != args[1].shape:
            return False
        else:
            compare: Any = torch.eq if op.overloadpacket is aten.equal else torch.isclose
            holds = lambda: compare(*args, **kwargs).all() == value  # noqa: E731
        self._guard(holds, "a branch" if isinstance(value, bool) else "a Python value", value)
        return value

    def _guard(self, holds: Any, what: str, value: Any) -> None:
        text = f"{what} stays {value!s:.40}"
        claim = Claim(text, self.builder.locate(), fixes_a_number=not isinstance(value, bool))
        self.guards.append(claim)
        with self:
            assume(holds(), text)

    def _of_floats(self, node: Node) -> Any:
        """The node as a formula of the arguments that are floats, if it is one."""
        if node in self.floats:
            return self.floats[node]
        if (value := constant_of(node)) is not None:
            return sympy.sympify(value.item()) if value.numel() == 1 else None
        function = _ON_FLOATS.get(getattr(family_of(node), "__name__", ""))
        if not (function and self.floats) or node.kwargs or node.meta["type"].shape:
            return None
        operands = map_leaves(Node, self._of_floats, node.args)
        is_plain = all(isinstance(x, int | float | sympy.Expr) for x in operands)
        return function(*operands) if is_plain else None

    def _note_steering(self, operands: Sequence[Any]) -> None:
        nodes = [self.node(x) for x in operands if isinstance(x, Tensor)]
        behind = ancestors(self.program.graph, nodes) if self.floats else []
        if all(x in self.floats for x in behind if x.op == "placeholder"):
            self.steering |= {self.labels[self.floats[x]] for x in behind if x in self.floats}

    def _noted(self, number: Any, value: int, label: str, kind: set[sympy.Symbol]) -> Any:
        kind.add(symbol := expression_of(number))
        self.sizes.others[symbol], self.labels[symbol] = value, label
        return number

    def _fakes(self, types: Any, nodes: Any) -> Any:
        if isinstance(types, TensorType):
            return self.track(self.sizes.fake(types), nodes)
        return tuple(map(_real_if_empty, map(self._fakes, types, nodes)))


def _real_if_empty(x: Tensor) -> Tensor:
    """ncnn has no empty blobs, and as a constant it folds away."""
    if not (is_empty(x.shape) and is_fixed(*x.shape)):
        return x
    with without_modes():
        return torch.empty([*map(int, x.shape)], dtype=x.dtype)
