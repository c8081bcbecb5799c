"""Records a running model, and notes each value that leaves the graph for Python."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from patcher.capture.size_numbers import as_size_formula
from patcher.graph.builder import GraphBuilder
from patcher.graph.evaluate import evaluate
from patcher.graph.inference import is_always_dense
from patcher.graph.ir import Program, leaves, map_leaves, origin_of
from patcher.graph.operators import READ_VALUES, is_sized_by_values
from patcher.graph.recorder import Args, Kwargs, Recorder
from patcher.graph.sizes import Sizes, is_fixed
from patcher.graph.types import TensorType
from patcher.report.findings import Origin
from patcher.torch_private import OpOverload, storage_key, without_modes


@dataclass(frozen=True)
class Frozen:
    """The graph is right only while `node` has this value, or this shape if `is_shape`."""

    node: Node
    value: Any
    origin: Origin
    is_shape: bool = False
    is_about_count: bool = False

    def read(self, result: Any) -> Any:
        return map_leaves(Tensor, lambda x: list(x.shape) if self.is_shape else x.tolist(), result)


class ModelRecorder(Recorder):
    def __init__(
        self, builder: GraphBuilder, sizes: Sizes, example: Sequence[Tensor], fake: bool
    ) -> None:
        super().__init__(builder, sizes, fake)
        self.failed_call: tuple[Any, list[Any]] = None, []  # the operator and its operands' shapes
        self.program = Program(builder.graph, sizes)
        self.frozen: list[Frozen] = []
        self._example = example
        self._written: set[int] = set()

    def call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op.overloadpacket in READ_VALUES:
            is_sized = self.sizes.symbols and len(args) == 1
            size = as_size_formula(self.node(args[0])) if is_sized else None
            if size is not None:
                return bool(size) if op is torch.ops.aten.is_nonzero.default else size
            value = self._run_for_real(op, args, kwargs)
            node = self.builder.call(op, map_leaves(Tensor, self.node, args), kwargs, None)
            self.frozen.append(Frozen(node, value, origin_of(node)))
            return value
        if not is_sized_by_values(op, args, self.varies):
            return super().call(op, args, kwargs)
        result = self._run_for_real(op, args, kwargs)
        types = map_leaves(Tensor, TensorType.of, result)
        node_args, node_kwargs = map_leaves(Tensor, self.node, (args, kwargs))
        nodes = self.record(op, node_args, node_kwargs, types)
        call = nodes if isinstance(nodes, Node) else nodes[0].args[0]
        call.meta["sized_by_values"] = True
        shapes = map_leaves(Tensor, lambda x: list(x.shape), result)
        self.frozen.append(Frozen(call, shapes, origin_of(call), is_shape=True))
        if isinstance(result, Tensor):
            return self.track(result, nodes)
        return type(result)(self.track(x, node) for x, node in zip(result, nodes, strict=True))

    def execute(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        try:
            return super().execute(op, args, kwargs)
        except Exception:
            self.failed_call = op, [x.shape for x in leaves(args) if isinstance(x, Tensor)]
            raise

    def listening(self) -> AbstractContextManager[None]:
        return nullcontext()

    def results(self, tensors: Sequence[Tensor]) -> tuple[list[Node], dict[int, Node]]:
        """Their nodes, and by place the real shape of each that is padded."""
        return [self.node(x) for x in tensors], {}

    def before_write(self, tensor: Tensor) -> None:
        super().before_write(tensor)
        self._written.add(storage_key(tensor))

    def has_written(self, tensor: Tensor) -> bool:
        """Of a tensor from before the run."""
        return tensor in self._nodes or storage_key(tensor) in self._written

    def release_written(self) -> None:
        """Keeps the weights as the model's own code left them, before they are rolled back."""
        for storage in self._written:
            self.builder.release(storage)

    def freeze(self, tensor: Tensor) -> Tensor:
        """A constant with the tensor's values in the example."""
        node = self.node(tensor)
        with without_modes():
            value = self._real(tensor).clone()
            self.frozen.append(Frozen(node, value.tolist(), self.builder.locate()))
        return value

    def _run_for_real(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = map_leaves(Tensor, self._real, (args, kwargs))
        return op(*args, **kwargs)

    def _real(self, tensor: Tensor) -> Tensor:
        node = self.tracked_node(tensor) if self.fake else None
        return evaluate(self.program, self._example, [node])[0] if node else tensor


class PythonEscapes(TorchFunctionMode):
    """Sees the ways out of a tensor, and back in, that pass no operator."""

    def __init__(self, recorder: ModelRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            if self._recorder.varies(args[0]):
                args = (self._recorder.freeze(args[0]), *args[1:])
            with without_modes():
                return function(*args, **kwargs)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and self._recorder.fake:
            args = (args[0], with_symbolic_bounds(args[1]), *args[2:])
        if (
            function is Tensor.contiguous
            and len(args) == 1
            and not (kwargs or is_fixed(*args[0].shape))
        ):
            # PyTorch would ask about the strides, and make each answer a condition.
            x = args[0]
            return x if is_always_dense(x) else x.clone(memory_format=torch.contiguous_format)
        if function is torch.linspace and self._recorder.varies((args, kwargs.get("steps"))):
            return _linspace(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and args:
            data = args[-1]
            if not isinstance(data, Tensor) and self._recorder.varies(data):
                own_dtype = args[0].dtype if function is Tensor.new_tensor else None
                return _stack(data, kwargs.get("dtype") or own_dtype)
        return function(*args, **kwargs)


def with_symbolic_bounds(index: Any) -> Any:
    """A slice would make a plain int of a 0-d tensor, where `item` can keep a size dynamic."""
    if type(index) is tuple:
        return tuple(map(with_symbolic_bounds, index))
    if not isinstance(index, slice):
        return index
    return slice(*map_leaves(Tensor, lambda x: x.item(), (index.start, index.stop, index.step)))


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Tensor:
    """PyTorch's own takes a plain int for the steps."""
    places, last = torch.arange(steps), (_stack(steps, torch.float32) - 1).clamp(min=1)
    step = (end - start) / last
    is_early = (places < steps // 2) | (places == 0)  # each half is counted from its own end
    values = torch.where(is_early, start + places * step, end - (last - places) * step)
    return values.to(dtype or values.dtype)


def _stack(data: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stack(item, dtype) for item in data])
    if isinstance(data, Tensor):
        return data.reshape(()).to(dtype or data.dtype)
    is_whole = isinstance(data, int | torch.SymInt)
    return torch.scalar_tensor(data, dtype=dtype or (torch.int64 if is_whole else torch.float32))
