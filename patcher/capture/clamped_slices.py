"""Keeps a slice such as `x[:, :64]` right when the examples lie on either side of its bound.

PyTorch asks which side the size is on, and drops a slice that takes everything. Here the bound
becomes `min(64, size)`, which asks nothing. An index such as `x[:, size // 2]`, which PyTorch would
fix, becomes a slice too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patcher.graph.sizes import Binding, expression_of, is_fixed, substitute

aten = torch.ops.aten


class ClampedSlices(TorchFunctionMode):
    def __init__(self, examples: Sequence[Binding]) -> None:
        super().__init__()
        self._examples = examples

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (aten.slice, aten.slice.Tensor) and len(args) > 2 and not kwargs:
            x, dim, *bounds = args
            clamped = [self._clamped(bound, x.shape[dim]) for bound in bounds[:2]]
            args = x, dim, *clamped, *bounds[2:]
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            args = *self._sliced(*args[:2]), *args[2:]
        return function(*args, **(kwargs or {}))

    def _sliced(self, x: Tensor, index: Any) -> tuple[Tensor, Any]:
        """A view of `x` that has the slices in question applied, and the rest of the index."""
        items, dim, is_changed = list(index if type(index) is tuple else [index]), 0, False
        for place, item in enumerate(items):
            if item is Ellipsis:
                dim = x.ndim - sum(map(axes_taken, items[place + 1 :]))
            elif isinstance(item, slice) and dim < x.ndim:
                start, stop = (self._clamped(n, x.shape[dim]) for n in (item.start, item.stop))
                if start is not item.start or stop is not item.stop:
                    x = aten.slice.Tensor(x, dim, start, stop, item.step or 1)
                    items[place], is_changed = slice(None), True
            elif isinstance(item, torch.SymInt) and not is_fixed(item) and dim < x.ndim:
                x, items[place], is_changed = x.narrow(dim, item, 1), 0, True
            dim += axes_taken(item)
        return x, tuple(items) if is_changed else index

    def _clamped(self, bound: Any, size: Any) -> Any:
        if not isinstance(bound, int | torch.SymInt) or is_fixed(bound, size):
            return bound
        excess = abs(expression_of(bound)) - expression_of(size)
        if not all(excess.free_symbols <= example.keys() for example in self._examples):
            return bound
        if len({substitute(excess, example) < 0 for example in self._examples}) == 1:
            return bound
        return torch.sym_max(size + bound, 0) if bound < 0 else torch.sym_min(bound, size)


def axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1
