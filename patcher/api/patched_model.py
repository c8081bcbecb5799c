"""Puts the model's own arguments and results around a module of flat tensors."""

import copy
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from patcher.errors import UsageError
from patcher.graph.ir import type_of
from patcher.graph.sizes import is_fixed
from patcher.interface.preparing import Lowered
from patcher.interface.roles import initial_states
from patcher.report.summary import Report
from patcher.runtime.checks import sizes_in
from patcher.runtime.interpreter import Interpreter, Sizes, Values
from patcher.runtime.manifest import NOISE, STATE, Blob, Ports
from patcher.runtime.schedule import FORWARD
from patcher.sources.arguments import Arguments
from patcher.sources.structure import tensors_in
from patcher.toolchain.emit import Emitted


class Adapter:
    """Holds nothing of the original model but the form of its call."""

    def __init__(self, prepared: Lowered, checks_sizes: bool = True) -> None:
        self._checks_sizes = checks_sizes
        self._arguments, self._results = prepared.subject.arguments, prepared.results
        self._inputs = [*map(type_of, prepared.program.inputs[: len(self._arguments.names)])]
        self._outputs = [*map(type_of, prepared.captured.outputs[: len(self._results.names)])]

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        tensors = self._arguments.of_call(args, kwargs)
        rows = list(zip(self._arguments.names, tensors, self._inputs, strict=True))
        if self._checks_sizes and (misfit := self.misfit(tensors)):
            raise UsageError(f"{misfit}; a second example in `inputs2` keeps a size dynamic")
        return tuple(x if x.dtype == wanted.dtype else x.to(wanted.dtype) for _, x, wanted in rows)

    def misfit(self, tensors: Sequence[Tensor]) -> str:
        rows = zip(self._arguments.names, tensors, self._inputs, strict=True)
        for name, x, wanted in () if torch.jit.is_tracing() else rows:
            if not _fits(x.shape, wanted.shape):
                shape = [size if is_fixed(size) else "?" for size in wanted.shape]
                return f"{name} must have the shape {shape}, not {list(x.shape)}"
        return ""

    def restore(self, flat: Any) -> Any:
        outputs = []
        for x, wanted in zip(tensors_in(flat), self._outputs, strict=False):
            if x.ndim != len(wanted.shape):
                x = x.reshape([size if is_fixed(size) else -1 for size in wanted.shape])
            outputs.append(x if x.dtype == wanted.dtype else x.to(wanted.dtype))
        return self._results.fill(outputs)

    def attach(self, traced: nn.Module) -> None:
        """Hooks live in Python only, so the saved file keeps the form that pnnx needs."""

        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            return nested_arguments(self._arguments, self.flatten(args, kwargs)), {}

        nn.Module.register_forward_pre_hook(traced, before, with_kwargs=True)
        nn.Module.register_forward_hook(traced, lambda _, args, flat: self.restore(flat))


class TorchEngine:
    """Lets the loader's interpreter run the graph in PyTorch."""

    def __init__(self, flat: nn.Module, prepared: Lowered, ports: Ports) -> None:
        self.ports, self._flat = ports, flat
        self._dtypes = [type_of(node).dtype for node in prepared.program.inputs]
        firsts = initial_states(prepared.subject).items()
        self._initial = {ports.inputs[place].name: torch.from_numpy(x) for place, x in firsts}

    def accepted(self, given: Values) -> tuple[Values, Sizes]:
        shapes = [(x, given[x.name].shape) for x in self.ports.inputs if x.name in given]
        return given, sizes_in(self.ports, shapes)

    def supply(self, blob: Blob, sizes: Sizes) -> Tensor:
        if blob.role == NOISE:
            return (torch.randn if blob.about == "normal" else torch.rand)(blob.shape_at(sizes))
        return self._initial.get(blob.name, torch.zeros(blob.shape_at(sizes)))

    def run(self, inputs: Values, sizes: Sizes) -> Values:
        fed = (x.to(dtype) for x, dtype in zip(inputs.values(), self._dtypes, strict=True))
        pairs = zip(self.ports.outputs, tensors_in(self._flat(*fed)), strict=True)
        return {b.name: x.reshape(b.shape_at(sizes)) if b.role == STATE else x for b, x in pairs}


class PatchedModel(nn.Module):
    """Called like the original, but made only of operators that export."""

    def __init__(self, prepared: Lowered, report: Report, ports: Ports | None = None) -> None:
        """`ports` is needed where the graph has more blobs than the model has tensors."""
        super().__init__()
        self._arguments, self._adapter = prepared.subject.arguments, Adapter(prepared)
        self.report, self.flat = report, Emitted(prepared.program)
        subject = prepared.subject
        self._ports = ports if subject.extra_inputs or subject.extra_outputs else None
        if ports and self._ports:
            self._interpreter = Interpreter({ports.name: TorchEngine(self.flat, prepared, ports)})
        self.fall_back_to(None)
        self.eval()

    def fall_back_to(self, model: Any) -> None:
        """That model answers at the sizes that the graph does not take."""
        self._at_other_sizes: Any
        vars(self)["_at_other_sizes"] = model  # not as a submodule

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._at_other_sizes is not None and self._adapter.misfit(
            self._arguments.of_call(args, kwargs)
        ):
            return self._at_other_sizes(*args, **kwargs)
        own = self._adapter.flatten(args, kwargs)
        if not (ports := self._ports):
            return self._adapter.restore(self.flat(*own))
        given = dict(zip(self._arguments.names, own, strict=True))
        values = self._interpreter.run(ports.as_method[FORWARD], given)
        return self._adapter.restore([values[blob.name] for blob in ports.outputs])

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A graph cannot be pickled, so a script that saves pnnx's result gets its own model."""
        if self._at_other_sizes is None:
            return super().__reduce_ex__(protocol)
        return copy.copy, (self._at_other_sizes,)


def nested_arguments(arguments: Arguments, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """In the model's own tuples and lists, which pnnx unpacks. Any other form stays flat."""
    args, kwargs = arguments.call(tensors)
    return args if not kwargs and is_plain(args) else tuple(tensors)


def is_plain(value: Any) -> bool:
    is_sequence = type(value) in (tuple, list) and len(value) > 0
    return all(map(is_plain, value)) if is_sequence else torch.is_tensor(value)


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(not is_fixed(b) or a == b for a, b in pairs)
