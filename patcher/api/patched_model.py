"""Puts the model's own arguments and results around a module of flat tensors."""

import copy
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from patcher.api.traces import nested_arguments
from patcher.errors import UsageError
from patcher.graph.ir import type_of
from patcher.graph.sizes import is_fixed
from patcher.pipeline.blob_roles import initial_states
from patcher.pipeline.convert import Converted
from patcher.pipeline.preparing import Prepared
from patcher.runtime.manifest import COUNT, GUARD, STATE
from patcher.sources.structure import tensors_in
from patcher.toolchain.emit import Emitted


class Adapter:
    """Holds nothing of the original model but the form of its call."""

    def __init__(self, prepared: Prepared, checks_sizes: bool = True) -> None:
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


class Extras:
    """Does in PyTorch what the loader does for the files: state, noise, guards and counts."""

    def __init__(self, prepared: Prepared) -> None:
        subject, self._sizes = prepared.subject, prepared.program.sizes
        self._outputs, own = subject.extra_outputs, len(subject.arguments.names)
        types = map(type_of, prepared.program.inputs[own:])
        self._inputs = list(zip(subject.extra_inputs, types, strict=True))
        self._state = {
            subject.extra_inputs[place - own].about: torch.from_numpy(values)
            for place, values in initial_states(subject).items()
        }

    def inputs_beside(self, own: Sequence[Tensor]) -> list[Tensor]:
        symbols = self._sizes.symbols.items() if self._inputs else ()
        known = {self._sizes.current(s): own[i].shape[d] for (i, d), s in symbols if i < len(own)}
        makers = {"normal": torch.randn, "uniform": torch.rand}
        return [
            self._state[extra.about].to(wanted.dtype)
            if extra.about in self._state
            else makers.get(extra.about, torch.zeros)(self._sizes.resolve(wanted.shape, known))
            for extra, wanted in self._inputs
        ]

    def take(self, outputs: Sequence[Tensor]) -> None:
        pairs = list(zip(reversed(self._outputs), reversed(outputs), strict=False))
        for extra, value in () if torch.jit.is_tracing() else pairs:
            if extra.role == GUARD and value.any():
                raise UsageError(f"the export assumes that {extra.about}\nThese inputs break that.")
        self._state = {extra.name: value for extra, value in pairs if extra.role == STATE}

    def cut(self, outputs: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        """Without their padding."""
        if isinstance(outputs, Tensor):
            return outputs
        results = list(outputs)
        for extra, shape in zip(reversed(self._outputs), reversed(outputs), strict=False):
            if extra.role == COUNT:
                place = int(extra.about.removeprefix("out"))
                results[place] = results[place][tuple(slice(round(n)) for n in shape.tolist())]
        return tuple(results)


class PatchedModel(nn.Module):
    """Called like the original, but made only of operators that export."""

    def __init__(self, converted: Converted, at_other_sizes: Any = None) -> None:
        super().__init__()
        self._at_other_sizes: Any
        vars(self)["_at_other_sizes"] = at_other_sizes  # not as a submodule
        self._arguments = converted.prepared.subject.arguments
        self.report = converted.report
        self.flat = Emitted(converted.prepared.program)
        self._adapter = Adapter(converted.prepared)
        self._extras = Extras(converted.prepared)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._at_other_sizes is not None and self._adapter.misfit(
            self._arguments.of_call(args, kwargs)
        ):
            return self._at_other_sizes(*args, **kwargs)
        own = self._adapter.flatten(args, kwargs)
        outputs = self.flat(*own, *self._extras.inputs_beside(own))
        self._extras.take(outputs if isinstance(outputs, tuple) else (outputs,))
        return self._adapter.restore(self._extras.cut(outputs))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A graph cannot be pickled, so a script that saves pnnx's result gets its own model."""
        if self._at_other_sizes is None:
            return super().__reduce_ex__(protocol)
        return copy.copy, (self._at_other_sizes,)


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(not is_fixed(b) or a == b for a, b in pairs)
