"""Searches for the fewest layers that must stay in fp32 for a run in fp16 to pass."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile

import numpy as np

from patcher.net.kinds import Shapes, is_product, multiply_adds, value_inputs
from patcher.net.layers import Layer
from patcher.net.limits import LARGEST
from patcher.net.net import Net
from patcher.net.precision import Precision, Reason
from patcher.net.survey import Survey, shapes_in

Passes = Callable[[Precision], bool]

_INHERITED = 0.7  # of a layer's blame, by those that rounded its inputs
_TAKE_MASKS = {"MultiHeadAttention", "SDPA", "Softmax"}  # to these, any vast number is as good
_HIDDEN = -600
_CASTS = 32  # multiply-adds that take as long as casting an element there and back
# The largest error falls faster than the predicted variance, so the first try keeps few layers.
_HOPE, _MOST_HALVINGS = 3, 8
_WORTH_A_RUN = 0.03  # of the multiply-adds


def out_of_range(net: Net, survey: Survey) -> dict[str, Reason]:
    """The layers that write or read a blob that fp16 cannot hold. The first of them says why."""
    found = {}
    for layer in (layer for layer in net if layer.kind != "Input"):
        inputs = list(value_inputs(layer))
        is_mask = layer.kind in _TAKE_MASKS and survey[inputs[-1]].sample.max() <= LARGEST
        if is_mask or layer.kind == "Embed":  # whose ids stay integers
            inputs.pop()
        if problems := [survey[blob].fp16_problem for blob in inputs if survey[blob].fp16_problem]:
            found[layer.name] = Reason(f"its input {problems[0]}")
        elif problems := [survey[b].fp16_problem for b in layer.outputs if survey[b].fp16_problem]:
            found[layer.name] = Reason(f"its result {problems[0]}", is_unusual=True)
    return found


def all_in_fp32(net: Net, precision: Precision, why: Reason) -> Precision:
    return precision.keeping({layer.name: why for layer in precision.candidates(net, why)})


def by_prediction(
    net: Net,
    precision: Precision,
    variances: Mapping[str, float],
    shapes: Shapes,
    allowed: float,
    passes: Passes,
    passes_all: Passes,
    why: Reason,
) -> Precision | None:
    """Keeps the layers that add the most variance for their cost. `allowed` is a share of it.

    `passes` runs the hardest trial, and `passes_all` is left for the candidates that may be chosen.
    """

    def cost(layer: Layer) -> int:
        return 1 + multiply_adds(layer, shapes) + _CASTS * math.prod(shapes[layer.outputs[0]])

    free = sorted(precision.candidates(net, why), key=lambda x: variances[x.name] / cost(x))
    left = np.cumsum([variances[layer.name] for layer in free])
    if not left.any():
        return None

    def leaving(share: float) -> Precision:
        kept = free[np.searchsorted(left, share * left[-1], "right") :]
        return precision.keeping({layer.name: why for layer in kept})

    shares = [min(_HOPE * allowed, 1 / 2) / 2**halvings for halvings in range(_MOST_HALVINGS)]
    for share in dropwhile(lambda x: not passes(leaving(x)), shares):
        enough, bolder = leaving(share), leaving(share * math.sqrt(2))
        gain = bolder.fp16_share(net, shapes) - enough.fp16_share(net, shapes)
        if gain > _WORTH_A_RUN and passes(bolder) and passes_all(bolder):
            return bolder
        if passes_all(enough):
            return enough
    return None


def fewest_in_fp32(
    net: Net, precision: Precision, exact: Survey, rounded: Survey, passes: Passes, why: Reason
) -> Precision:
    """Given that `precision` fails, and that it passes with every layer in fp32.

    Products are settled first, with all else in fp32, since they are what fp16 makes fast.
    """
    blame, shapes = _blame(net, exact, rounded), shapes_in(exact)
    free = precision.candidates(net, why)
    costly = [layer for layer in free if is_product(layer) or layer.kind == "Embed"]
    cheap = [layer for layer in free if not is_product(layer) and layer.kind != "Embed"]
    costly.sort(key=lambda layer: -blame[layer.name] / math.sqrt(1 + multiply_adds(layer, shapes)))
    cheap.sort(key=lambda layer: -blame[layer.name])

    def keeping(layers: Sequence[Layer]) -> Precision:
        return precision.keeping({layer.name: why for layer in layers})

    costly = _shortest_start(costly, lambda some: passes(keeping([*some, *cheap])))
    cheap = _shortest_start(cheap, lambda some: passes(keeping([*costly, *some])))
    return keeping([*costly, *cheap])


def _shortest_start(layers: list[Layer], suffice: Callable[[list[Layer]], bool]) -> list[Layer]:
    """To within a factor of 1.5, which takes about four runs. All of them are known to suffice."""
    if not layers or suffice([]):
        return []
    powers = range(math.ceil(math.log(len(layers), 1.5)))
    counts = [*sorted({round(1.5**power) for power in powers} - {len(layers)}), len(layers)]
    place = bisect_left(counts, True, hi=len(counts) - 1, key=lambda n: suffice(layers[:n]))
    return layers[: counts[place]]


def _blame(net: Net, exact: Survey, rounded: Survey) -> dict[str, float]:
    """How much error each layer adds. One that amplifies error also blames those before it."""
    errors = {blob: _error(exact[blob].sample, rounded[blob].sample) for blob in net.writers}
    blame: dict[str, float] = {}
    for layer in reversed(net.layers):
        before = max((errors[blob] for blob in value_inputs(layer)), default=0)
        after = max(errors[blob] for blob in layer.outputs)
        inherited = (_INHERITED * blame[reader.name] for reader in net.readers_of(layer))
        blame[layer.name] = max(math.sqrt(max(after**2 - before**2, 0)), *inherited, 0)
    return blame


def _error(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Relative, and at most 1. What a mask hides does not count."""
    counts = np.isfinite(exact) & ((exact > _HIDDEN) | ~(rounded <= _HIDDEN))
    exact, rounded = exact[counts].astype(np.float64), rounded[counts].astype(np.float64)
    if not np.isfinite(rounded).all():
        return 1
    return min(float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1)), 1)
