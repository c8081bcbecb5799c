"""Where a graph turns a small error into a whole step, and which of its values have no error."""

import operator
from typing import Any

import torch
from torch.fx import Node

from patcher.graph.ir import Program, family_of, leaves, type_of
from patcher.graph.views import KEEP_ORDER

aten = torch.ops.aten


def families(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


CASTS = families("to _to_copy type_as")
ROUNDINGS = families("floor ceil round trunc")
COMPARISONS = families("lt le gt ge eq ne sign bucketize searchsorted")
JOINS = families(
    "cat concat concatenate stack hstack vstack dstack column_stack slice_scatter select_scatter "
    "index_put index_copy where"
)
# Each element of the result is an element of an operand, or a constant.
MOVES = KEEP_ORDER | JOINS
MOVES |= families(
    "clone permute transpose t mT movedim swapaxes expand expand_as repeat flip roll slice select "
    "narrow split split_with_sizes chunk unbind index index_select gather take_along_dim pad copy "
    "masked_fill dropout pixel_shuffle pixel_unshuffle upsample_nearest1d upsample_nearest2d"
)
# ncnn and PyTorch both give the nearest float32 to the true result.
_ROUNDED_ALIKE = families(
    "add sub rsub mul neg abs square relu clamp clamp_min clamp_max hardtanh maximum minimum "
    "amax amin max min max_pool2d"
)
# These can be made to, at the price of more layers.
_REFINABLE = families("div true_divide reciprocal log2 log10 exp2 sqrt")
_KEEP_EXACT = MOVES | CASTS | _ROUNDED_ALIKE | _REFINABLE
_ROUNDED_DIVISIONS = families("floor_divide remainder fmod frac")
_EXACT_ON_WHOLE_NUMBERS = families("sum cumsum mean pow") | _ROUNDED_DIVISIONS
# Their rules look at the operands to see whether ncnn's own layer will do.
_WITH_SPECIAL_CASES = families(
    "grid_sampler grid_sampler_2d grid_sampler_3d scaled_dot_product_attention"
)
_TAKE_ANGLES = families("sin cos polar remainder fmod frac")
_KEEP_ANGLES = MOVES | CASTS | families("add sub rsub mul div neg upsample_linear1d")
_NORMS = families("layer_norm group_norm instance_norm rms_norm")
NARROW = torch.uint8, torch.int8, torch.int16
NARROW_ARITHMETIC = [aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.square, aten.pow]


def is_float(node: Node) -> bool:
    return any(each and each.dtype.is_floating_point for each in leaves(type_of(node)))


def is_rounding(node: Node) -> bool:
    if family_of(node) in CASTS:
        is_whole = not is_float(node) and type_of(node).dtype != torch.bool
        return is_whole and is_float(node.all_input_nodes[0])
    return family_of(node) in ROUNDINGS


def is_step(node: Node) -> bool:
    divides = family_of(node) in _ROUNDED_DIVISIONS or bool(node.kwargs.get("rounding_mode"))
    return divides or is_rounding(node) or family_of(node) in COMPARISONS


def exact_nodes(program: Program, on_whole_numbers: bool = False) -> set[Node]:
    """Those that can have PyTorch's very bits: nothing learned or transcendental precedes them."""
    keeping = _KEEP_EXACT | _EXACT_ON_WHOLE_NUMBERS if on_whole_numbers else _KEEP_EXACT
    exact: set[Node] = set()
    for node in program.live_nodes():
        keeps = node.target is operator.getitem or family_of(node) in keeping
        is_source = node.op != "call_function" or not is_float(node) or is_rounding(node)
        if is_source or (keeps and exact.issuperset(node.all_input_nodes)):
            exact.add(node)
    return exact


def decisive_nodes(program: Program) -> set[Node]:
    """The calls in which a last bit may decide a whole step, or an extreme value the result."""
    exact, decisive = exact_nodes(program, on_whole_numbers=True), set[Node]()
    for node in reversed(program.live_nodes()):
        operands = [x for x in node.all_input_nodes if x in exact and is_float(x)]
        if is_step(node) or node in decisive:
            decisive.update(operands)
    return decisive.union(filter(_has_special_cases, program.live_nodes()), _phases(program))


def _phases(program: Program) -> set[Node]:
    """The running sums that become angles, in which only the error modulo a turn counts."""
    angles: set[Node] = set()
    for node in reversed(program.live_nodes()):
        if family_of(node) in _TAKE_ANGLES or (node in angles and family_of(node) in _KEEP_ANGLES):
            angles.update(node.all_input_nodes)
    sums = (node for node in angles if family_of(node) is aten.cumsum)
    return {node for node in sums if is_float(node.all_input_nodes[0])}


def _has_special_cases(node: Node) -> bool:
    if (family := family_of(node)) is aten.mish:  # what a norm gives is never vast
        return family_of(node.all_input_nodes[0]) not in _NORMS
    return family in _WITH_SPECIAL_CASES or (
        family in NARROW_ARITHMETIC and type_of(node).dtype in NARROW
    )
