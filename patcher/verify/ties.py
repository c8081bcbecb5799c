"""PyTorch leaves open which of equal values `topk` and `sort` put first. Rules keep their order."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.graph.evaluate import evaluate
from patcher.graph.ir import Program
from patcher.verify.in_torch import reproduces
from patcher.verify.trials import Trial, as_arrays

aten = torch.ops.aten

_TOLERANCE = 1e-5


def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return x.sort(dim=dim, descending=descending, stable=True)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *ordered: bool) -> Any:
    return [part.narrow(dim, 0, k) if x.ndim else part for part in _sort(x, dim, largest)]


_STABLE: dict[Any, Any] = {
    aten.topk.default: _topk,
    aten.sort.default: _sort,
    aten.argsort.default: lambda *args: _sort(*args).indices,
}


def with_stable_ties(captured: Program, trial: Trial) -> Trial:
    """The trial as the model would answer it, had PyTorch chosen as the rules do."""
    if not any(node.target in _STABLE for node in captured.live_nodes()):
        return trial
    own, stable = (
        as_arrays(evaluate(captured, trial.inputs, captured.outputs, stand_ins))
        for stand_ins in ({}, _STABLE)
    )
    if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(own, stable, strict=True)):
        return trial
    # The graph may speak for the model only if it agrees with it before the change.
    is_faithful = reproduces(captured, trial.inputs, trial.expected, _TOLERANCE)
    return replace(trial, expected=stable) if is_faithful else trial
