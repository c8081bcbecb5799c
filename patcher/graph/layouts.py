"""Remembers the layout that each ATen call gives for fixed shapes.

Fake tensors take up to a millisecond a call, and blocks, passes and probes repeat their calls.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patcher.graph.ir import leaves
from patcher.graph.types import SYMBOLIC
from patcher.torch_private import OpOverload, fake_with_layout, is_plain_fake, schema, storage_key

_MOST_REMEMBERED = 20_000


@dataclass(frozen=True)
class _Result:
    layout: tuple[Any, ...]
    is_view: bool  # of the first operand
    is_operand: bool


class _Varies(Exception):
    """The call's result may depend on more than its key holds."""


_results: dict[Hashable, _Result] = {}


def remembered(
    infer: Callable[[], Any], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What `infer` returns for this call on fake tensors, without it if the call is known."""
    first = args[0] if args else None
    if op.namespace != "aten" or schema(op).is_mutable or not isinstance(first, Tensor):
        return infer()
    try:
        key = op, torch.get_default_dtype(), tuple(kwargs), _key((args, list(kwargs.values())))
    except _Varies:
        return infer()
    if known := _results.get(key):
        return first if known.is_operand else fake_with_layout(first, known.is_view, *known.layout)
    result = infer()
    if is_plain_fake(result):
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        shared = [storage_key(x) == storage_key(result) for x in operands]
        if not any(shared[1:]):
            if len(_results) > _MOST_REMEMBERED:
                _results.clear()
            _results[key] = _Result(_layout(result), shared[0], result is first)
    return result


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.storage_offset()


def _key(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if is_plain_fake(value):
        return _layout(value)
    if isinstance(value, (Tensor, *SYMBOLIC)):
        raise _Varies
    return repr(value)  # which tells 1 from 1.0 and True
