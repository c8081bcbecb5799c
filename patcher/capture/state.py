"""Leaves the user's model as it was: attributes, weights, training flags and random state."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patcher.capture.attributes import owners
from patcher.capture.origins import type_name
from patcher.graph.ir import leaves
from patcher.graph.operators import written_tensors
from patcher.report.findings import Finding
from patcher.sources.half_models import HALF_PRECISION
from patcher.torch_private import (
    DispatchMode,
    FakeTensor,
    OpOverload,
    keep_call_stacks,
    modes_restored,
    storage_key,
)

_MUTABLE = (dict, list, set, deque)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[list[Finding]]:
    """Puts the model in eval mode, in float32 and on the CPU, until the block ends."""
    with ExitStack() as undo:
        _remember(model, undo)
        undo.enter_context(modes_restored())
        keep_call_stacks(model)
        findings = []
        if any(getattr(m, "training", False) and _depends_on_mode(m) for m in model.modules()):
            message = "the model is in training mode, and was exported in eval mode"
            findings.append(Finding("training-mode", message, "warning"))
        journal = _WriteJournal()
        undo.callback(journal.undo)
        with journal, suppress(NotImplementedError):  # an exported program refuses `eval`
            model.eval()
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor.dtype in HALF_PRECISION or tensor.device.type not in ("cpu", "meta"):
                dtype = torch.float32 if tensor.dtype in HALF_PRECISION else tensor.dtype
                tensor.data = tensor.data.to("cpu", dtype)
        yield findings


@contextmanager
def rolled_back(model: nn.Module, watch_writes: bool = True) -> Iterator[None]:
    """Undoes whatever running the model inside the block changes."""
    with ExitStack() as undo:
        _remember(model, undo)
        journal = _WriteJournal()
        undo.callback(journal.undo)
        with journal if watch_writes else nullcontext(), torch.jit.optimized_execution(False):
            yield


@contextmanager
def watching_writes() -> Iterator[Callable[[Tensor], bool]]:
    """Yields a test of whether the block wrote to a tensor from before it."""
    with _WriteJournal() as journal:
        yield lambda tensor: storage_key(tensor) in journal.written


def _depends_on_mode(module: nn.Module) -> bool:
    name = type_name(module)
    return "Dropout" in name or "BatchNorm" in name


def _remember(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    containers: list[Any] = []
    for _, owner in owners(model):
        if not isinstance(owner, torch.jit.ScriptModule):
            attributes = vars(owner)
            containers += [attributes, *(x for x in attributes.values() if isinstance(x, _MUTABLE))]
        elif hasattr(owner, "training"):  # a frozen module has none
            undo.callback(setattr, owner, "training", owner.training)
    undo.callback(_refill, containers, list(map(_contents, containers)))
    for tensor in chain(model.parameters(), model.buffers()):
        if not nn.parameter.is_lazy(tensor):
            undo.callback(setattr, tensor, "data", tensor.data)


def _contents(container: Any) -> Any:
    if not container:  # as a module's dozen tables of hooks are
        return ()
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(containers: list[Any], earlier: list[Any]) -> None:
    for container, contents in zip(containers, earlier, strict=True):
        now, then = (c.values() if isinstance(c, dict) else c for c in (container, contents))
        # Passing over what is unchanged also spares the read-only mappings of some libraries.
        if len(now) != len(then) or any(map(operator.is_not, now, then)):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)


class _WriteJournal(DispatchMode):
    """Copies a tensor from before the block just ahead of a write to it, and only then."""

    def __init__(self) -> None:
        super().__init__()
        self._new_storages: set[int] = set()
        self.written: set[int] = set()
        self._saved: dict[object, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(op, args, kwargs):
            storage = storage_key(tensor)
            if storage not in self._new_storages and not isinstance(tensor, FakeTensor):
                self.written.add(storage)
                region = (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                if region not in self._saved:
                    self._saved[region] = tensor.detach(), tensor.clone()
        result = op(*args, **kwargs)
        if not (op.is_view or isinstance(result, FakeTensor)):
            self._new_storages |= _storages(result) - _storages((args, kwargs))
        return result

    def undo(self) -> None:
        with torch.inference_mode():
            for tensor, contents in reversed(self._saved.values()):
                tensor.copy_(contents)


def _storages(values: Any) -> set[int]:
    return {storage_key(value) for value in leaves(values) if isinstance(value, Tensor)}
