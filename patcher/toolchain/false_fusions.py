"""Calls that pnnx would fuse into a layer that computes something else.

The trace clones what such a call reads. That breaks pnnx's pattern, and it drops the clone later.
"""

from collections.abc import Callable

import torch
from torch.fx import Node

from patcher.graph.ir import constant_of, leaves, type_of
from patcher.graph.sizes import is_fixed, is_one, same_sizes
from patcher.lowering.batch_marks import ROTATED_AXES, is_rotation

aten = torch.ops.aten


def would_be_fused_wrongly(node: Node) -> bool:
    is_false = _TESTS.get(node.target)
    return bool(is_false and is_false(node))


def _is_false_shuffle(reshape: Node) -> bool:
    """pnnx takes these three calls for a channel shuffle, whatever shape they end in."""
    steps = [reshape]
    for op in (aten.permute.default, aten.reshape.default):
        if (earlier := steps[-1].all_input_nodes[0]).target is not op:
            return False
        steps.append(earlier)
    is_swap = list(leaves(steps[1].args[1])) == [0, 2, 1, 3, 4]
    source = type_of(steps[2].all_input_nodes[0]).shape
    return is_swap and not same_sizes(source, type_of(reshape).shape)


def _has_dynamic_mask(attention: Node) -> bool:
    """pnnx would fuse it into MultiHeadAttention, and then fail to reshape the mask."""
    masks = [mask for mask in attention.args[3:4] if isinstance(mask, Node)]
    return any(sum(not is_fixed(size) for size in type_of(mask).shape) > 1 for mask in masks)


def _is_false_rotation(product: Node) -> bool:
    """RotaryEmbed reads half a row of sines for each row of a head, whatever their shape."""
    if not is_rotation(product):
        return False
    turned, sines = product.all_input_nodes
    shape, values = type_of(sines).shape, constant_of(sines)
    fits = all(map(is_one, shape[:-2])) and same_sizes(shape[-2:], type_of(turned).shape[-2:])
    if not fits or len(shape) > ROTATED_AXES + 1:
        return True
    return values is not None and not torch.equal(*values.tensor_split(2, -1))


_TESTS: dict[object, Callable[[Node], bool]] = {
    aten.reshape.default: _is_false_shuffle,
    aten.scaled_dot_product_attention.default: _has_dynamic_mask,
    aten.mul.Tensor: _is_false_rotation,
}
