"""Records a model whose sizes follow values, as a graph of padded tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from patcher.capture.clamped_slices import ClampedSlices
from patcher.capture.model_recorder import Frozen, ModelRecorder
from patcher.capture.size_numbers import as_size_formula
from patcher.counts.padded import COUNTS, HEADROOM, Bounds, Counts, Padded
from patcher.counts.selections import SELECTIONS, puts_one_for_each
from patcher.counts.steps import Call, step_for
from patcher.errors import ExportError, Unsupported
from patcher.graph.builder import GraphBuilder
from patcher.graph.claims import assume
from patcher.graph.evaluate import Evaluator
from patcher.graph.intervals import Intervals, is_integer
from patcher.graph.ir import ancestors, constant_of, leaves, map_leaves, type_of
from patcher.graph.operators import READ_VALUES, is_sized_by_values, masks_among
from patcher.graph.recorder import Args, Kwargs, Recorder
from patcher.graph.sizes import Sizes, example_of, expression_of, is_fixed, same_sizes, settle
from patcher.graph.types import SYMBOLIC, TensorType
from patcher.report.findings import Finding
from patcher.sources.subject import shapes_of
from patcher.torch_private import OpOverload, decompositions, without_function_modes, without_modes

aten = torch.ops.aten

_WORTH_NO_GUARD = 8  # a bound that the model has is taken if it is at most so many times too large


class CountingRecorder(ModelRecorder):
    """The model gets fake tensors, whose shapes hold counts. Their nodes are padded."""

    def __init__(
        self,
        builder: GraphBuilder,
        sizes: Sizes,
        examples: Sequence[Sequence[Tensor]],
        bounds: Bounds,
    ) -> None:
        """The first of `examples` is the one that runs."""
        super().__init__(builder, sizes, examples[0], fake=True)
        self._examples, self._bounds = examples, bounds
        self._evaluators = {id(example): Evaluator(self.program, example) for example in examples}
        self._padder = Recorder(builder, sizes, fake=True)
        self.counts = Counts(sizes, sizes.bind(shapes_of(examples[0])))
        self._shapes: dict[Node, Sequence[Any]] = {}  # as the model sees them
        self._lists: dict[Hashable, tuple[Node, Any]] = {}
        self._decomposing: list[OpOverload] = []
        self._depth = 0  # of our own work, in which a question about a count is not the model's

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For what the model asks about counts."""
        answer = torch.SymBool.__bool__

        def ask(question: Any) -> bool:
            if self._depth or not self.counts.bear_on(condition := expression_of(question)):
                return answer(question)
            value = bool(example_of(question))
            if not self.counts.is_settled(condition):
                self._freeze(condition, value)
            return value

        token, self.sizes.takes_condition = COUNTS.set(self.counts), self._takes_condition
        try:
            with patch.object(torch.SymBool, "__bool__", ask), _Slices(self.counts):
                yield
        finally:
            COUNTS.reset(token)
            self.sizes.takes_condition = None

    def results(self, tensors: Sequence[Tensor]) -> tuple[list[Node], dict[int, Node]]:
        nodes, shapes = [self.node(x) for x in tensors], {}
        for place, node in enumerate(nodes):
            with self._padding():
                if (x := self._operand(node)).axes:
                    lengths = (
                        torch.zeros((), dtype=torch.int64) + x.length(n) for n in range(x.ndim)
                    )
                    shapes[place] = self._padder.node(torch.stack([*lengths]).clamp(min=0))
                nodes[place] = self._padder.node(x.filled(0))
        return nodes, shapes

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        self._depth += 1
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except Unsupported as reason:
            if self._depth > 1:
                raise
            message = f"{op.overloadpacket} cannot be converted to ncnn"
            advice = "give it a tensor of fixed size, with a mask, or cut the model short before it"
            origin = self.builder.locate()
            raise ExportError(
                [Finding("unsupported-op", message, origin=origin, why=str(reason), next=advice)]
            ) from None
        finally:
            self._depth -= 1

    def call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        is_put = op is aten.index_put.default and self.varies(masks_among(args[1]))
        if puts_one_for_each(*args) if is_put else is_sized_by_values(op, args, self.varies):
            if not (select := SELECTIONS.get(op.overloadpacket.__name__)):
                raise Unsupported(
                    "the size of its result follows the values, and has no padded form"
                )
            with self:
                return select(self, *args, **kwargs)
        if not self._has_counts((args, kwargs)):
            is_read = op.overloadpacket in (aten.item, aten._local_scalar_dense)
            if is_read and is_integer(node := self.node(args[0])):
                return self._as_size(node)
        elif op.overloadpacket in READ_VALUES:
            raise Unsupported("it reads a tensor whose size follows the values")
        elif not step_for(op):
            return self._decomposed(op, args, kwargs)
        return super().call(op, args, kwargs)

    def record(self, op: OpOverload, args: Args, kwargs: Kwargs, types: Any) -> Any:
        if not (self._has_counts((args, kwargs)) and (step := step_for(op))):
            return super().record(op, args, kwargs, types)
        with self._padding():
            args, kwargs = map_leaves(Node, self._operand, (args, kwargs))
            result = step(Call(op, args, kwargs, types, self.counts))
            if isinstance(types, TensorType):
                return self._node_of(result, types)
            return [*map(self._node_of, result, types)]

    def freeze(self, tensor: Tensor) -> Tensor:
        if self._has_counts(tensor):
            raise Unsupported("Python reads a tensor whose size follows the values")
        return super().freeze(tensor)

    def places(self, find: Callable[..., tuple[Tensor, Tensor | None]], *operands: Any) -> Tensor:
        nodes = map_leaves(Tensor, self.node, operands)
        if (
            key := (find, *(x if isinstance(x, Node) else str(x) for x in nodes))
        ) not in self._lists:
            with self._padding():
                found, count = find(self, *map_leaves(Node, self._operand, nodes))
                size = found.shape[0] if count is None else self._new_count(count, found.shape[0])
                self._lists[key] = self._node_of(found, TensorType((size,), torch.int64)), size
        node, size = self._lists[key]
        return self.track(self.sizes.fake(TensorType((size,), torch.int64)), node)

    def bound_for(self, count: Tensor, least: int = 0, most: Any = None) -> Any:
        node, bounds = self._padder.node(count), self._bounds
        unit: Any = (
            type_of(self.program.inputs[bounds.unit[0]]).shape[bounds.unit[1]] if bounds.unit else 1
        )
        needs = (self._need(node, example, least) for example in self._examples)
        bound = bounds.given or bounds.choose(len(self.counts), needs) * unit
        if most is not None and (bound >= most if is_fixed(bound, most) else not bounds.given):
            bounds.guessed |= not is_fixed(most)  # its cost is quadratic, so sizes have a limit
            return most
        low, high = self._interval(node, self._example)
        if bounds.unit or low < 0 or high > bound:
            bounds.guessed = True
            limit = (
                f"{bound:,}" if is_fixed(bound) else f"{HEADROOM} times what the examples suggest"
            )
            assume(
                (count >= 0) & (count <= bound),
                f"a size stays within {limit}, which max_count sets",
            )
        return bound

    def last_of(self, size: Any) -> Any:
        return self.counts.bound(size) - 1

    def is_constant(self, padded: Tensor) -> bool:
        return not self._padder.varies(padded)

    def _need(self, count: Node, example: Sequence[Tensor], least: int) -> tuple[float, int]:
        wanted = max(HEADROOM * self._value(count, example), least, 1)
        own = self._interval(count, example)[1]
        unit = self._bounds.unit
        return own if own <= _WORTH_NO_GUARD * wanted and not least else wanted, example[
            unit[0]
        ].shape[unit[1]] if unit else 1

    def _value(self, count: Node, example: Sequence[Tensor]) -> int:
        with without_modes():
            return int(self._evaluators[id(example)].value_of(count))

    def _interval(self, count: Node, example: Sequence[Tensor]) -> tuple[float, float]:
        nodes, binding = ancestors(self.program.graph, [count]), self.sizes.bind(shapes_of(example))
        with without_modes():
            return Intervals(self.program, binding, {}, nodes).of(count)

    def _new_count(self, count: Tensor, bound: Any) -> Any:
        count = count.reshape(()).long().clamp(min=0).clamp(max=bound)
        return self.counts.new(count, bound, self._value(self._padder.node(count), self._example))

    def _as_size(self, node: Node) -> Any:
        """An integer that Python reads may be a length, as in `arange(lengths.max())`."""
        if (size := as_size_formula(node)) is not None:
            return size
        with self._padding():
            count = self._operand(node).data
            return self._new_count(count, self.bound_for(count))

    def _decomposed(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        reason = "it takes a tensor whose size follows the values, and has no padded form"
        # Some definitions lead back to the operator that they define.
        for function in () if op in self._decomposing else decompositions(op):
            self._decomposing.append(op)
            try:
                with suppress(Unsupported, RuntimeError), self:
                    if (result := function(*args, **kwargs)) is not NotImplemented:
                        return result
            finally:
                self._decomposing.pop()
        raise Unsupported(reason)

    def _has_counts(self, arguments: Any) -> bool:
        return any(
            x in self._shapes
            if isinstance(x, Node)
            else any(map(self.counts.bear_on, x.shape if isinstance(x, Tensor) else [x]))
            for x in leaves(arguments)
        )

    @contextmanager
    def _padding(self) -> Iterator[None]:
        self._depth += 1
        try:
            with without_modes(), without_function_modes(), self._padder:
                yield
        finally:
            self._depth -= 1

    def _operand(self, node: Node) -> Padded:
        source: Any = node.args[0] if node in self._shapes else node
        if (data := constant_of(source)) is None:
            data = self._padder.track(self.sizes.fake(type_of(source)), source)
        shape = map_leaves(SYMBOLIC, settle, tuple(self._shapes.get(node, data.shape)))
        return Padded(self._fitted(data, shape), shape, self.counts)

    def _fitted(self, data: Tensor, shape: Sequence[Any]) -> Tensor:
        """A count that turns out to equal another size takes that one's bound."""
        for axis, size in enumerate(map(self.counts.bound, shape)):
            if not same_sizes([size], [data.shape[axis]]):
                data = F.pad(data, [0, 0] * (data.ndim - 1 - axis) + [0, size - data.shape[axis]])
        return data

    def _node_of(self, data: Tensor, wanted: TensorType) -> Node:
        data = self._fitted(data.to(wanted.dtype), wanted.shape)
        node = self._padder.node(data)
        if any(map(self.counts.bear_on, wanted.shape)):  # one node may stand for several shapes
            node = self.builder.call(aten.alias.default, (node,), {}, TensorType.of(data))
            self._shapes[node], node.meta["has_padding"] = wanted.shape, True
        return node

    def _takes_condition(self, condition: sympy.Basic) -> bool:
        is_ours = self.counts.bear_on(condition)
        if is_ours and not self.counts.holds_anyway(condition):
            self._freeze(condition, True)
        return is_ours

    def _freeze(self, condition: sympy.Basic, value: bool) -> None:
        with self._padding():
            node = self._padder.node(self.counts.truth(condition))
        self.frozen.append(Frozen(node, value, self.builder.locate(), is_about_count=True))


class _Slices(ClampedSlices):
    def __init__(self, counts: Counts) -> None:
        super().__init__(())
        self._counts = counts

    def _clamped(self, bound: Any, size: Any) -> Any:
        is_number = isinstance(bound, int | torch.SymInt)
        if not is_number or (is_fixed(bound) and bound == 0):
            return bound
        if not (self._counts.bear_on(bound) or self._counts.bear_on(size)):
            return bound
        return (
            torch.sym_max(size + bound, 0) if example_of(bound) < 0 else torch.sym_min(bound, size)
        )
