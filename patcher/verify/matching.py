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
from patcher.verify.compare import scale_of

UNRELATED = 0.5  # an error from which on two tensors are taken to have nothing in common
_SAMPLES = 256
_VAST = 1e29  # a mask hides scores with any such number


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
    values: Mapping[Hashable, np.ndarray], nodes: Iterator[tuple[Node, np.ndarray]]
) -> Matches:
    by_size: defaultdict[int, list[Hashable]] = defaultdict(list)
    for key, array in values.items():
        by_size[array.size].append(key)
    samples = {n: np.stack([_sample(values[key]) for key in keys]) for n, keys in by_size.items()}
    matches = Matches({key: (np.inf, []) for key in values}, {})
    for node, expected in nodes:
        matches.by_node[node] = np.inf
        if not (keys := by_size.get(expected.size)) or not expected.size:
            continue
        scale = _scale(expected)
        # A sample's error is a lower bound, which spares nearly every full comparison.
        bounds = _gaps(_sample(expected), samples[expected.size]).max(-1) / scale
        for place in np.argsort(bounds)[: np.count_nonzero(bounds < UNRELATED)]:
            best, nearest = matches.by_value[keys[place]]
            if bounds[place] <= best or bounds[place] < matches.by_node[node]:
                error = float(_gaps(expected, values[keys[place]]).max()) / scale
                matches.by_node[node] = min(error, matches.by_node[node])
                if error <= best and error < UNRELATED:
                    matches.by_value[keys[place]] = error, [*(nearest * (error == best)), node]
    return matches


def error_between(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.size != actual.size:
        return np.inf
    return float(_gaps(expected, actual).max(initial=0)) / _scale(expected)


def _scale(values: np.ndarray) -> float:
    return scale_of(np.where(np.abs(values) < _VAST, values, 0)) or 1


def _sample(values: np.ndarray) -> np.ndarray:
    places = np.arange(_SAMPLES) * 2_654_435_761 % max(values.size, 1)
    return np.asarray(values[places] if values.size else places, np.float32)


def _gaps(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    want, got = (np.clip(x, -_VAST, _VAST) for x in (expected, actual))
    gaps = np.nan_to_num(np.abs(want - got), nan=np.inf)
    return np.where(np.isnan(want) & np.isnan(got), 0, gaps)
