"""Finds the fixed axes along which a bare trace would answer another size, and wrongly.

A saved trace has no loader to check its inputs. Most are right at other sizes or fail there, and
users rely on the first, so only the others are made to fail.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.graph.ir import Program
from patcher.graph.types import TensorType
from patcher.sources.example_values import resized
from patcher.sources.spec import FP32_TOLERANCE
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject
from patcher.toolchain.emit import Emitted, blob_inputs, pin_axis
from patcher.verify.compare import compare_all, typical_scales
from patcher.verify.trials import as_arrays

Run = Callable[[list[Tensor]], Any]


def pin_misleading_axes(subject: Subject, lowered: Program) -> None:
    def run(inputs: list[Tensor]) -> Any:
        return Emitted(lowered)(*blob_inputs(lowered, inputs))

    for index, dim in sorted(misleading_axes(subject, run)):
        pin_axis(lowered.inputs[index], dim)


def misleading_axes(subject: Subject, run: Run) -> set[tuple[int, int]]:
    """Each axis is doubled by itself, and together with the others of its size."""
    example = subject.examples[0]
    axes = [(i, dim) for i, x in enumerate(example) for dim in range(x.ndim)]
    sizes = {
        (i, dim): example[i].shape[dim] for i, dim in axes if (i, dim) not in subject.dynamic_axes
    }
    alike = (tuple(other for other in sizes if sizes[other] == size) for size in sizes.values())
    misleading: set[tuple[int, int]] = set()
    for group in dict.fromkeys([*((axis,) for axis in sizes), *alike]):
        if misleading.isdisjoint(group) and _misleads(subject, run, _doubled(example, group)):
            misleading.update(group)
    return misleading


def _doubled(example: list[Tensor], axes: tuple[tuple[int, int], ...]) -> list[Tensor]:
    shapes = [list(x.shape) for x in example]
    for index, dim in axes:
        shapes[index][dim] *= 2
    pairs = zip(example, shapes, strict=True)
    return [resized(x, TensorType(tuple(shape), x.dtype)) for x, shape in pairs]


def _misleads(subject: Subject, run: Run, inputs: list[Tensor]) -> bool:
    try:
        actual = as_arrays(tensors_in(run(inputs)))
    except Exception:  # as the saved trace will fail
        return False
    try:
        with rolled_back(subject.root):
            expected = as_arrays(run_reference(subject, inputs))
    except Exception:  # the trace answers where the model refuses
        return True
    floors = typical_scales(len(expected), [expected])
    return not all(x.passes for x in compare_all(expected, actual, FP32_TOLERANCE, floors))
