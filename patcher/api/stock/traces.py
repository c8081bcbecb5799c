"""Gives a flat trace the form that `torch.jit.trace` would have given it."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn

from patcher.api.patched_model import is_plain, nested_arguments
from patcher.interface.preparing import Lowered
from patcher.sources.structure import Structure, tensors_in
from patcher.toolchain.emit import blob_inputs, quiet_torchscript
from patcher.torch_private import stock_trace, stock_trace_module


class _Nested(nn.Module):
    def __init__(self, flat: nn.Module, results: Structure | None) -> None:
        super().__init__()
        self.flat, self._results = flat, results

    def forward(self, *args: Any) -> Any:
        outputs = self.flat(*tensors_in(args))
        return self._results.fill(tensors_in(outputs)) if self._results else outputs


def as_saved(ready: Lowered, flat: Any, may_return_dict: bool) -> Any:
    args = nested_arguments(
        ready.subject.arguments, blob_inputs(ready.program, ready.subject.examples[0])
    )
    result = ready.results.fill(torch.zeros(()) for _ in ready.results.names)
    is_table = isinstance(result, Mapping) and all(map(torch.is_tensor, result.values()))
    is_table = is_table and may_return_dict and all(isinstance(key, str) for key in result)
    results = Structure(dict(result)) if is_table else ready.results if is_plain(result) else None
    is_flat = not results or _is_flat(result)
    if is_flat and all(map(torch.is_tensor, args)):
        return flat
    with torch.no_grad(), quiet_torchscript():
        return stock_trace(_Nested(flat, results), args, check_trace=False, strict=False)


def with_methods(traces: Mapping[str, Any], examples: Mapping[str, Any]) -> Any:
    """One trace that has each of these as a method."""
    holder = nn.Module()
    for number, (name, traced) in enumerate(traces.items()):
        holder.add_module(part := f"method{number}", traced)
        method = lambda self, *args, part=part: getattr(self, part).forward(*args)  # noqa: E731
        setattr(holder, name, MethodType(method, holder))
    with torch.no_grad(), quiet_torchscript():
        return stock_trace_module(holder, dict(examples), check_trace=False, strict=False)


def _is_flat(result: Any) -> bool:
    is_tuple = type(result) is tuple and len(result) > 1
    return all(map(torch.is_tensor, result)) if is_tuple else torch.is_tensor(result)
