"""Marks the calls that do one kind of work, which their operators alone would not tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# The bounds of the Clip layer that each end of a shortcut becomes, by its kind.
LANDMARKS = {"start": 3.4001e38, "top": 3.4002e38, "sort": 3.4003e38, "nms": 3.4004e38}

_library = torch.library.Library("pnnx_patcher", "FRAGMENT")
_library.define("landmark(Tensor x, str kind) -> Tensor")
_library.impl("landmark", lambda x, kind: x.clone(), "CompositeExplicitAutograd")
landmark = torch.ops.pnnx_patcher.landmark.default

current_work = ContextVar("work", default="")


@contextmanager
def marked(work: str) -> Iterator[None]:
    """The calls in the block, and the layers that are made of them, count as this work."""
    token = current_work.set(work)
    try:
        yield
    finally:
        current_work.reset(token)


def with_shortcut(kind: str, function: Any, x: Tensor) -> Tensor:
    """`function(x)`, between marks that last through pnnx. The runtime can then do its work."""
    return landmark(function(landmark(x, "start")), kind)
