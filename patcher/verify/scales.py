"""Gives each element of an output the scale of the part or the channel that it belongs to.

The values alone cannot tell a small channel from one that is near zero by chance. The graph can:
an element has the scale of the last layer that mixed values, times whatever scaled it since.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import computer, run_nodes
from patcher.graph.exactness import CASTS, JOINS, MOVES, families, is_float
from patcher.graph.ir import Program, ancestors, constant_of, family_of, leaves, map_leaves, type_of
from patcher.verify.compare import Results

aten = torch.ops.aten

_WIDELY = 8  # a channel that is this many times smaller than the largest has a scale of its own
_ENOUGH = 16  # values, for their largest to be a scale and not chance
_MOST_CANCELLED = 1e-3

_LIKE_MOVES = MOVES | families(
    "sum mean amax amin avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d max_pool2d"
)
_KEEP_SCALE = CASTS | families(
    "abs neg relu relu6 leaky_relu elu gelu silu mish hardswish clamp clamp_min clamp_max hardtanh"
)
_SUMS, _PRODUCTS = families("add sub rsub"), families("mul div")
_UP_TO_ONE = families("sigmoid hardsigmoid tanh softmax _softmax")
# By operator: the places of its weight and its bias, the weight's axis of channels, the result's.
_LAYERS = {
    **dict.fromkeys(families("conv1d conv2d conv3d"), (1, 2, 0, 1)),
    **dict.fromkeys(families("conv_transpose1d conv_transpose2d conv_transpose3d"), (1, 2, 1, 1)),
    **dict.fromkeys(families("matmul mm"), (1, 2, -1, -1)),
    aten.convolution: (1, 2, 0, 1),
    aten.linear: (1, 2, 0, -1),
    aten.addmm: (2, 0, -1, -1),
    aten.batch_norm: (1, 2, 0, 1),
    aten.group_norm: (2, 3, 0, 1),
    aten.layer_norm: (2, 3, 0, -1),
}


class Scales:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._gains: dict[Node, Tensor | None] = {}
        tails = {output: self._tail(output) for output in program.outputs}
        self._uneven = {x for x, tail in tails.items() if any(map(self._is_uneven, tail))}
        self._nodes = set().union(*(tails[output] for output in self._uneven))

    def shares(self, inputs: Sequence[Tensor], expected: Results) -> list[np.ndarray | None]:
        """For each output, its elements' scales as shares of its own. None if they are alike."""
        plain, known = computer(self._program, inputs), self._known(inputs, expected)

        def compute(node: Node, args: Any, kwargs: Any) -> _Scaled:
            values = map_leaves(_Scaled, lambda x: x.value, (args, kwargs))
            value = known[node] if node in known else plain(node, *values)
            if node not in self._nodes:
                return _Scaled(value, value)
            if not _carries(node):
                return _Scaled(value, map_leaves(Tensor, lambda x: self._own(node, x, args), value))
            scale = _carried(node, value, args, lambda *parts: plain(node, parts, values[1]))
            return _Scaled(value, scale)

        pairs = run_nodes(ancestors(self._program.graph, self._uneven, known), compute)
        found = {node: _as_shares(result) for node, result in pairs if node in self._uneven}
        return [found.get(output) for output in self._program.outputs]

    def _known(self, inputs: Sequence[Tensor], expected: Results) -> dict[Node, Tensor]:
        """An output that has its own scale is the model's answer, so nothing before it need run."""
        sizes = self._program.sizes
        binding = sizes.bind([x.shape for x in inputs])
        return {
            node: torch.tensor(values)
            for node, values in zip(self._program.outputs, expected, strict=False)
            if node in self._nodes and not _carries(node) and values.size >= _ENOUGH
            if values.shape == sizes.resolve(type_of(node).shape, binding)
        }

    def _tail(self, output: Node) -> set[Node]:
        """The nodes that hand their scales on to `output`."""
        pending, tail = [output], set()
        while pending:
            if (node := pending.pop()) not in tail and is_float(node):
                tail.add(node)
                pending += node.all_input_nodes if _carries(node) else []
        return tail

    def _is_uneven(self, node: Node) -> bool:
        if family_of(node) in _PRODUCTS:
            factors = [x for x in map(constant_of, node.all_input_nodes) if x is not None]
            return any(_differ_widely(x.abs()) for x in factors)
        if family_of(node) in _LAYERS and node not in self._gains:
            self._gains[node] = _uneven_gains(node)
        return family_of(node) in JOINS or self._gains.get(node) is not None

    def _own(self, node: Node, value: Tensor, args: Any) -> Tensor:
        """The scale of a result that owes none to its operands."""
        self._is_uneven(node)
        if constant_of(node) is not None:
            return _where_apart(value.abs())
        largest, gains = _largest(value), self._gains.get(node)
        if family_of(node) in _UP_TO_ONE:
            largest = 1
        elif gains is not None and gains.numel() == value.shape[dim := _LAYERS[family_of(node)][3]]:
            by_channel = gains * 2 * _largest(value.movedim(dim, -1) / gains)
            return _where_apart(by_channel).expand_as(value.movedim(dim, -1)).movedim(-1, dim)
        elif value.numel() < _ENOUGH and args and isinstance(args[0], _Scaled):
            operands = [x for x in leaves(args[0].value) if isinstance(x, Tensor)]
            largest = max([largest, *map(_largest, operands)])
        return torch.tensor(float(largest)).expand(value.shape)


class _Scaled:
    """Not a tuple, so that `map_leaves` does not look inside."""

    def __init__(self, value: Any, scale: Any) -> None:
        self.value, self.scale = value, scale


def _carries(node: Node) -> bool:
    family = family_of(node)
    if family is aten.div:
        divisor = node.args[1]
        return not node.kwargs and not (isinstance(divisor, Node) and constant_of(divisor) is None)
    if family in _KEEP_SCALE:
        return is_float(node.all_input_nodes[0])
    return node.target is operator.getitem or any(
        family in kind for kind in (_LIKE_MOVES, _SUMS, _PRODUCTS)
    )


def _carried(node: Node, value: Any, args: Any, call: Any) -> Any:
    family, scales = family_of(node), map_leaves(_Scaled, lambda x: x.scale, args)
    if family in _SUMS | _PRODUCTS:
        a, b = (torch.as_tensor(x).float().abs() for x in scales[:2])
        scale = a + b if family in _SUMS else a * b if family is aten.mul else a / b
    else:
        scale = scales[0] if family in _KEEP_SCALE else call(*scales)
    if not isinstance(value, Tensor):
        return scale
    scale = scale.abs().expand(value.shape)
    is_sample = value.numel() >= _ENOUGH and 2 * value.count_nonzero() > value.numel()
    if is_sample and family not in MOVES and node.target is not operator.getitem:
        return scale.clamp(max=_largest(value)).maximum(scale * _MOST_CANCELLED)
    return scale


def _uneven_gains(layer: Node) -> Tensor | None:
    """How much the layer magnifies each channel, if that differs widely."""
    *places, dim, _ = _LAYERS[family_of(layer)]
    operands = [layer.args[place] if place < len(layer.args) else None for place in places]
    weight, bias = (constant_of(x) if isinstance(x, Node) else None for x in operands)
    if weight is None or not weight.is_floating_point():
        return None
    gains = weight.movedim(dim, 0).reshape(weight.shape[dim], -1).norm(dim=1).float()
    if bias is not None and bias.shape == gains.shape:
        gains = gains + bias.abs()
    return gains if _differ_widely(gains) else None


def _largest(x: Tensor) -> float:
    return float(x.abs().float().nan_to_num(0, 0).max()) if x.numel() else 0


def _differ_widely(scales: Tensor) -> bool:
    return bool(((scales > 0) & (scales.float() * _WIDELY < _largest(scales))).any())


def _where_apart(scales: Tensor) -> Tensor:
    largest = _largest(scales)
    return torch.where(scales * _WIDELY < largest, scales, largest)


def _as_shares(result: _Scaled) -> np.ndarray:
    """Where the graph gives no scale, as for padding, the whole output's applies."""
    scale = result.scale.float().maximum(result.value.abs().float())
    shares = (scale / _largest(result.value)).nan_to_num(1, 1).clamp(max=1)
    return torch.where(shares > 0, shares, 1).numpy()
