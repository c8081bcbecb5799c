"""Puts the model's own arguments and results around a module of flat tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patcher.errors import UsageError
from patcher.graph.ir import type_of
from patcher.graph.sizes import is_fixed
from patcher.pipeline.convert import Converted
from patcher.pipeline.preparing import Prepared
from patcher.toolchain.emit import Emitted


class Adapter:
    """Holds nothing of the original model but the form of its call."""

    def __init__(self, prepared: Prepared) -> None:
        self._arguments, self._results = prepared.subject.arguments, prepared.results
        self._inputs = [type_of(node) for node in prepared.program.inputs]
        self._outputs = [type_of(node) for node in prepared.captured.outputs]

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        tensors = self._arguments.of_call(args, kwargs)
        rows = list(zip(self._arguments.names, tensors, self._inputs, strict=True))
        for name, x, wanted in () if torch.jit.is_tracing() else rows:
            if not _fits(x.shape, wanted.shape):
                shape = [size if is_fixed(size) else "?" for size in wanted.shape]
                raise UsageError(
                    f"{name} must have the shape {shape}, not {list(x.shape)}; "
                    "a second example in `inputs2` keeps a size dynamic"
                )
        return tuple(x if x.dtype == wanted.dtype else x.to(wanted.dtype) for _, x, wanted in rows)

    def restore(self, flat: Tensor | tuple[Tensor, ...]) -> Any:
        outputs = []
        for x, wanted in zip(
            flat if isinstance(flat, tuple) else [flat], self._outputs, strict=True
        ):
            if x.ndim != len(wanted.shape):
                x = x.reshape([size if is_fixed(size) else -1 for size in wanted.shape])
            outputs.append(x if x.dtype == wanted.dtype else x.to(wanted.dtype))
        return self._results.fill(outputs)

    def attach(self, traced: nn.Module) -> None:
        """Hooks live in Python only, so the saved file keeps the flat form that pnnx needs."""
        nn.Module.register_forward_pre_hook(
            traced, lambda _, args, kwargs: (self.flatten(args, kwargs), {}), with_kwargs=True
        )
        nn.Module.register_forward_hook(traced, lambda _, args, flat: self.restore(flat))


class PatchedModel(nn.Module):
    """Called like the original, but made only of operators that export."""

    def __init__(self, converted: Converted) -> None:
        super().__init__()
        self.report = converted.report
        self.flat = Emitted(converted.prepared.program)
        self._adapter = Adapter(converted.prepared)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._adapter.restore(self.flat(*self._adapter.flatten(args, kwargs)))


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(not is_fixed(b) or a == b for a, b in pairs)
