"""Turns a write through a view into a new value for the tensor that was viewed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.torch_private import OpOverload

aten = torch.ops.aten

KEEP_ORDER = {
    aten.alias, aten.contiguous, aten.detach, aten.flatten, aten.ravel, aten.reshape,
    aten.reshape_as, aten.squeeze, aten.unflatten, aten.unsqueeze, aten.view, aten.view_as,
    aten._unsafe_view,
}  # fmt: skip
_OWN_INVERSE = {aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T}


@dataclass
class View:
    """`op(parent, *args, **kwargs)`, or result number `index` of it."""

    parent: Tensor
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None
    parent_node: Node | None  # what the parent held when the view was last read

    def read(self, source: Tensor) -> Tensor:
        result = self.op(source, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]

    def written(self, value: Tensor) -> Tensor:
        """The parent as it would be with `value` in the viewed places."""
        family = self.op.overloadpacket
        if family in KEEP_ORDER:
            return value.reshape(self.parent.shape)
        if family in _OWN_INVERSE:
            return self.read(value)
        if family is aten.permute:
            return value.movedim(tuple(range(value.ndim)), tuple(self.args[0]))
        if family is aten.slice:
            return aten.slice_scatter(self.parent, value, *self.args)
        if family is aten.select:
            return aten.select_scatter(self.parent, value, *self.args)
        places = self.read(torch.arange(self.parent.numel()).view(self.parent.shape))
        flat = self.parent.flatten().index_put((places.flatten(),), value.flatten())
        return flat.view(self.parent.shape)
