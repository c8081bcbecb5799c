"""Pairs the values of two graphs that should agree, by the values alone.

pnnx fuses, splits and renames layers, and files from another route have no names in common with
the model. Numbers survive all that.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import values_of
from patcher.graph.ir import Program, constant_of
from patcher.net.survey import sample_of
from patcher.verify.distance import gaps_between, ordinary_scale

UNRELATED = 0.5  # an error from which on two tensors are taken to have nothing in common


@dataclass(frozen=True)
class Matches:
    """Errors are shares of the node's scale."""

    by_value: dict[Hashable, tuple[float, list[Node]]]  # the nearest nodes
    by_node: dict[Node, float]


def node_values(program: Program, inputs: Sequence[Tensor]) -> Iterator[tuple[Node, np.ndarray]]:
    """Every tensor that the graph computes, flat and as float32."""
    fed = program.cast_inputs(inputs)
    wanted = {node for node in program.live_nodes() if constant_of(node) is None}
    for node, value in values_of(program, fed, wanted):
        if isinstance(value, Tensor) and not value.is_complex():
            yield node, value.detach().float().numpy().ravel()


def match(
    values: Mapping[Hashable, np.ndarray],
    nodes: Iterator[tuple[Node, np.ndarray]],
    sampled_from: Mapping[Hashable, int] | None = None,
) -> Matches:
    """`values` are whole, or else samples from arrays of the sizes in `sampled_from`."""
    by_size: defaultdict[int, list[Hashable]] = defaultdict(list)
    for key, array in values.items():
        by_size[sampled_from[key] if sampled_from else array.size].append(key)
    samples = {
        size: np.stack([values[key] if sampled_from else sample_of(values[key]) for key in keys])
        for size, keys in by_size.items()
    }
    matches = Matches({key: (np.inf, []) for key in values}, {})
    for node, expected in nodes:
        matches.by_node[node] = np.inf
        if not (keys := by_size.get(size := expected.size)) or not size:
            continue
        sample = sample_of(expected)
        expected = sample if sampled_from else expected
        scale = ordinary_scale(expected)
        # A sample's error is a lower bound, which spares nearly every full comparison.
        bounds = gaps_between(sample, samples[size]).max(-1) / scale
        for place in np.argsort(bounds)[: np.count_nonzero(bounds < UNRELATED)]:
            best, nearest = matches.by_value[keys[place]]
            if bounds[place] <= best or bounds[place] < matches.by_node[node]:
                error = float(gaps_between(expected, values[keys[place]]).max()) / scale
                matches.by_node[node] = min(error, matches.by_node[node])
                if error <= best and error < UNRELATED:
                    equals = nearest if error == best else []
                    matches.by_value[keys[place]] = error, [*equals, node]
    return matches
