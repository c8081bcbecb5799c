"""Predicts how much each layer's rounding moves the outputs, from one backward pass in PyTorch."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from patcher.diagnose.layer_table import nodes_by_layer
from patcher.graph.evaluate import computer, run_nodes
from patcher.graph.ir import Program, constant_of, family_of
from patcher.net.net import Net
from patcher.net.survey import Survey
from patcher.precision.simulation import rounding_gain

aten = torch.ops.aten


def error_variances(
    net: Net, exact: Survey, program: Program, inputs: Sequence[Tensor]
) -> dict[str, float]:
    """By layer, up to one factor. It is empty where PyTorch has no gradient."""
    effects: dict[Node, float] = {}  # of a small relative error in each element
    outputs: list[Tensor] = []
    with torch.enable_grad(), warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")  # that our own operators have no gradient of their own
        nodes = nodes_by_layer(net.layers, exact, _watched(program, inputs, effects, outputs))
        generator = torch.Generator().manual_seed(0)
        probes = [torch.randn(x.shape, generator=generator) / _scale(x) for x in outputs]
        torch.autograd.backward(outputs, probes)
        return {x.name: _variance(nodes[x.name], rounding_gain(x), effects) for x in net}
    return {}


def _watched(
    program: Program, inputs: Sequence[Tensor], effects: dict[Node, float], outputs: list[Tensor]
) -> Iterator[tuple[Node, np.ndarray]]:
    """Runs the graph, so that a backward pass from `outputs` will fill in `effects`."""
    plain = computer(program, program.cast_inputs(inputs))

    def note(node: Node, value: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            effects[node] = float((gradient * value).nan_to_num(0, 0, 0).norm()) ** 2

    def compute(node: Node, args: Any, kwargs: Any) -> Any:
        x = plain(node, args, kwargs)
        if isinstance(x, Tensor) and x.is_floating_point() and constant_of(node) is None:
            x = x if x.requires_grad else x.detach().requires_grad_()
            x.register_hook(partial(note, node, x.detach()))
        return x

    for node, x in run_nodes([*program.live_nodes()], compute):
        if isinstance(x, Tensor) and x.is_floating_point() and constant_of(node) is None:
            outputs += [x] * (node in program.outputs)
            yield node, x.detach().float().numpy().ravel()


def _scale(output: Tensor) -> float:
    return float(output.detach().nan_to_num(0, 0, 0).abs().max()) or 1


def _variance(own: Sequence[Node], gain: float, effects: dict[Node, float]) -> float:
    """A layer rounds its inputs once. Rounding attention's scores is like rounding its queries."""

    def largest(nodes: Iterable[Node]) -> float:
        return max(filter(math.isfinite, (effects.get(x, 0) for x in nodes)), default=0)

    attending = (x for x in own if family_of(x) is aten.scaled_dot_product_attention)
    results = largest([*own, *(x.all_input_nodes[0] for x in attending)])
    return results * gain**2 + largest(x for node in own for x in node.all_input_nodes)
