"""Runs a graph in PyTorch, and compares it with the reference."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from patcher.graph.evaluate import evaluate
from patcher.graph.ir import Program
from patcher.verify.compare import Results, compare, typical_scale
from patcher.verify.trials import as_arrays


def run_in_torch(program: Program, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    fed = program.cast_inputs(inputs)
    return as_arrays(evaluate(program, fed, program.outputs))


def reproduces(
    program: Program, inputs: Sequence[Tensor], expected: Results, tolerance: float
) -> bool:
    try:
        actual = run_in_torch(program, inputs)
    except Exception:  # sizes that the graph took for granted do not fit
        return False
    return len(expected) == len(actual) and all(
        compare(want, got, tolerance, typical_scale([want])).passes
        for want, got in zip(expected, actual, strict=True)
    )
