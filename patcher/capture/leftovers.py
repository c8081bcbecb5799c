"""Finds state wherever it is kept, by following each call's inputs into the next call's result.

A graph holds what an earlier call left behind as a constant, and a long delay hides that from any
few trials.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from patcher.capture.origins import Locator
from patcher.capture.reference import run_reference
from patcher.errors import ExportError
from patcher.graph.exactness import families
from patcher.graph.ir import leaves
from patcher.graph.operators import written_tensors
from patcher.report.findings import Finding, Origin
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject
from patcher.torch_private import DispatchMode, OpOverload

_OVERWRITE = families("copy_ fill_ zero_ index_copy_ index_put_ scatter_")


class Leftovers(DispatchMode):
    """Runs the reference call after call, and raises if a result reads an earlier call's values."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject, self._calls = subject, 0
        # By storage. One with values of an earlier call has the place that first read them.
        self._current, self._earlier = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def run(self, inputs: Sequence[Tensor], call: Callable[..., Any] = run_reference) -> Any:
        """What `call` returns. Hold no earlier result, which would look left over."""
        self._calls += 1
        self._earlier.update(dict.fromkeys(self._current))
        self._current.clear()
        if self._calls > 1 and not self._earlier:  # the model keeps nothing
            return call(self._subject, inputs)
        inputs = [x.clone() for x in inputs]
        self._current.update(dict.fromkeys(_storages(inputs)))
        with self:
            result = call(self._subject, inputs)
        for storage in _storages(tensors_in(result)):
            if storage in self._earlier:
                raise ExportError([state_finding(self._earlier[storage] or Origin())])
        return result

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if op.is_view or name.startswith("new_") or name.endswith("_like"):  # no value is read
            return result
        read = _storages(args[1:] if op.overloadpacket in _OVERWRITE else args)
        written = _storages(written_tensors(op, args, kwargs) or result)
        origins = [self._earlier[storage] for storage in read if storage in self._earlier]
        for storage in written:
            if origins:
                self._earlier[storage] = origins[0] or Locator(self._subject.root)()
            else:
                self._earlier.pop(storage, None)
            if any(source in self._current for source in read):
                self._current[storage] = None
        return result


def _storages(values: Any) -> list[Any]:
    tensors = (x for x in leaves(values) if isinstance(x, Tensor))
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]


def state_finding(origin: Origin) -> Finding:
    return Finding(
        "state",
        "the model keeps state: its result reads what an earlier call left behind",
        origin=origin,
        why="files can carry only attributes of the model that keep their shape, and a trace none",
        next="keep it in a buffer of fixed size, or pass it in as an input and return it",
    )
