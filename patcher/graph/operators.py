"""Facts about ATen operators that recording depends on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from patcher.graph.ir import leaves
from patcher.torch_private import OpOverload, schema

aten = torch.ops.aten

READ_VALUES = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}
_SIZED_BY_VALUES = {
    aten.nonzero_numpy.default,
    aten.where.default,
    aten._pack_padded_sequence.default,
}
_RANDOMNESS_SWITCHES = ("train", "training", "dropout_p")


def is_random(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    for position, argument in enumerate(schema(op).arguments):
        if argument.name in _RANDOMNESS_SWITCHES:
            return bool(args[position] if position < len(args) else argument.default_value)
    return True


def is_sized_by_values(op: OpOverload, args: tuple[Any, ...], varies: Callable[..., bool]) -> bool:
    """Whether the shape of the result depends on values that come from the inputs."""
    if op is aten.index.Tensor:
        return varies(masks_among(args[1]))
    if op.name() == "torchvision::nms":
        return True
    if op is aten.one_hot.default:
        return len(args) < 2 or args[1] < 0
    if op in (
        aten.masked_select.default,
        aten.repeat_interleave.self_Tensor,
        aten.tensor_split.tensor_indices_or_sections,
    ):
        return varies(args[1])
    return op in _SIZED_BY_VALUES or torch.Tag.dynamic_output_shape in op.tags


def masks_among(indices: list[Tensor | None]) -> list[Tensor]:
    return [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]


def per_axis(values: Any, count: int) -> list[int]:
    """A stride, or a setting like it, of which one number may stand for every axis."""
    listed = list(leaves(values))
    return listed * count if len(listed) == 1 else listed


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of the call, defaults too."""
    arguments = schema(op).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False))
    return {argument.name: argument.default_value for argument in arguments} | given | kwargs


def written_tensors(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not (places := _written_arguments(op)):
        return []
    given = [args[index] if index < len(args) else kwargs.get(name) for index, name in places]
    return [x for x in leaves(given) if isinstance(x, Tensor)]


def functional_form(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any] | None:
    """A call that returns what `op` would write."""
    namespace, name = getattr(torch.ops, op.namespace), op.overloadpacket.__name__
    places = _written_arguments(op)
    if all(name in kwargs for _, name in places):  # `out=`
        others = {k: v for k, v in kwargs.items() if k not in {name for _, name in places}}
        return lambda: op.overloadpacket(*args, **others)
    pure = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    if pure == name or not hasattr(namespace, pure) or [i for i, _ in places] != [0]:
        return None
    if name == "normal_":
        pure = "normal_functional"
    return lambda: getattr(namespace, pure)(*args, **kwargs)


@cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(schema(op).arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
