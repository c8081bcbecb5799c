"""The ways from a pipeline's tensors to Python that pass no operator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.capture.clamped_slices import axes_taken
from patcher.capture.model_recorder import PythonEscapes, with_symbolic_bounds
from patcher.capture.pipelines.hosted import is_hosted_place
from patcher.capture.pipelines.loops import Loops
from patcher.graph.recorder import Args
from patcher.graph.sizes import is_fixed

aten = torch.ops.aten

_FILLS = {torch.full: 1, torch.full_like: 1, Tensor.new_full: 2}  # each with its value's place
_JOINS = torch.cat, torch.concat, torch.concatenate, torch.stack


def _filled(function: Any, args: Args, kwargs: Any) -> Tensor:
    """PyTorch would read the value as a plain number."""
    *given, value = args
    dtype = kwargs.get("dtype") or (value if function is torch.full else args[0]).dtype
    return function(*given, 1, **kwargs | {"dtype": dtype}) * value.to(dtype)


class Escaped:
    """What `numpy()` gives. It can only be returned."""

    def __init__(self, tensor: Tensor, refuse: Callable[..., Any]) -> None:
        self.tensor, self._refuse = tensor, refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__array__":
            raise AttributeError(name)
        return self.used()

    def used(self, *_: Any) -> Any:
        message = "the pipeline goes on in NumPy, which cannot be recorded"
        self._refuse("capture-failed", message, advice="return the tensor, or the array as it is")

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = used


class PipelineEscapes(PythonEscapes):
    def __init__(self, loops: Loops) -> None:
        super().__init__(loops.recorder)
        self._loops, self._own = loops, loops.recorder

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        kwargs, recorder = kwargs or {}, self._own
        if function in _JOINS and args and recorder.traps:
            args = self._loops.whole(args[0]), *args[1:]
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            args = *self._placed(args[0], with_symbolic_bounds(args[1])), *args[2:]
        elif (
            function in _FILLS
            and len(args) == _FILLS[function] + 1
            and isinstance(args[-1], Tensor)
        ):
            return _filled(function, args, kwargs)
        is_method = args and isinstance(args[0], Tensor)
        if is_method and (result := self._left(function, *args, **kwargs)) is not None:
            return result
        return super().__torch_function__(function, types, args, kwargs)

    def _left(self, function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """What Python gets in place of an array, a list or a tuple, if not those themselves."""
        recorder = self._own
        if function is Tensor.numpy and recorder.varies(x):
            return Escaped(x, recorder.refuse)
        if function is Tensor.tolist and recorder.varies(x):
            is_followed = recorder.is_open_here or recorder.builder.rounds or not is_fixed(*x.shape)
            return self._listed(x) if is_followed else None
        if function in (Tensor.unbind, torch.unbind):
            axis = args[0] if args else kwargs.get("dim", 0)
            return None if is_fixed(x.shape[axis]) else self._loops.over(x, axis)
        if function in (Tensor.split, torch.split) and args and isinstance(args[0], int):
            axis = args[1] if args[1:] else kwargs.get("dim", 0)
            return None if is_fixed(x.shape[axis]) else self._loops.split(x, args[0], axis)
        return None

    def _listed(self, x: Tensor) -> Any:
        """Integers become symbols, and other values stay tensors."""
        if x.ndim and not is_fixed(x.shape[0]):
            return self._loops.over(x, 0, self._listed)
        if x.is_floating_point() or x.dtype == torch.bool or not is_fixed(*x.shape):
            return [*map(self._listed, x.unbind())] if x.ndim else x
        numbers = np.empty(int(x.numel()), object)
        for place, number in enumerate(self._own.numbers_in(x) if numbers.size else ()):
            numbers[place] = number
        return numbers.reshape([*map(int, x.shape)]).tolist()

    def _placed(self, x: Tensor, index: Any) -> tuple[Tensor, Any]:
        """A view of `x` at the places that the host finds, and the rest of the index.

        PyTorch's own indexing would ask whether each is 0, and fix it if so.
        """
        items, axis, rest = list(index if type(index) is tuple else [index]), 0, []
        for place, item in enumerate(items):
            if item is Ellipsis:
                axis = x.ndim - sum(map(axes_taken, items[place + 1 :]))
            elif isinstance(item, Tensor) and not item.ndim and item.dtype == torch.int64:
                item = item.item() if self._own.builder.rounds else item
            if isinstance(item, torch.SymInt) and self._own.bears(self._own.numbers, item):
                x = aten.select.int(x, axis, item)
                continue
            is_part = isinstance(item, slice) and any(
                bound is not None for bound in (item.start, item.stop, item.step)
            )
            if is_part and axis < x.ndim and is_hosted_place(self._own, x, item.start):
                x, item = (
                    aten.slice.Tensor(x, axis, item.start, item.stop, item.step or 1),
                    slice(None),
                )
            rest.append(item)
            axis += axes_taken(item)
        is_same = len(rest) == len(items) and all(a is b for a, b in zip(rest, items, strict=True))
        return x, index if is_same else tuple(rest)
