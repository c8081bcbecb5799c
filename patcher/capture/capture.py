"""Runs a model once under the recorder."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from patcher.capture.attributes import changed_leaves, snapshot
from patcher.capture.counting import CountingRecorder
from patcher.capture.exported import replay_exported
from patcher.capture.model_recorder import Frozen, ModelRecorder, PythonEscapes
from patcher.capture.origins import Locator
from patcher.capture.patch_engine import module_patches
from patcher.capture.state import rolled_back
from patcher.capture.torchscript import replaying_torchscript
from patcher.errors import ExportError, summarize
from patcher.graph.builder import GraphBuilder
from patcher.graph.ir import Program
from patcher.graph.sizes import Sizes
from patcher.graph.types import TensorType
from patcher.plugins import Patch
from patcher.report.findings import Finding
from patcher.sources.structure import Structure, tensors_in
from patcher.sources.subject import Subject
from patcher.torch_private import announce_export, whole_operators


@dataclass(frozen=True)
class Captured:
    program: Program
    results: Structure
    frozen: list[Frozen]
    patches: Counter[Patch]
    findings: list[Finding]
    changes_model: bool
    real_shapes: dict[int, Node]  # of the outputs that are padded, by place


class CaptureError(ExportError):
    """With the graph so far, and the operator that failed, if it was one, with its shapes."""

    def __init__(self, finding: Finding, recorder: ModelRecorder) -> None:
        super().__init__([finding])
        self.program, self.call = recorder.program, recorder.failed_call


def capture(
    subject: Subject,
    example: Sequence[Tensor],
    disabled: Collection[str],
    symbolic_axes: Sequence[tuple[int, int]] = (),
    fake: bool = False,
) -> Captured:
    """With `fake`, or with any symbolic axis, values are computed only where Python reads them."""
    locator = Locator(subject.root)
    locator.outermost = sys._getframe()
    builder, sizes = GraphBuilder(locator), Sizes()
    sizes.locate, fake = locator, fake or bool(symbolic_axes or subject.bounds)
    inputs = fakes_of(example, symbolic_axes, sizes) if fake else [x.clone() for x in example]
    recorder = ModelRecorder(builder, sizes, example, fake)
    if subject.bounds:
        others = [x for x in subject.examples if x is not example and symbolic_axes]
        recorder = CountingRecorder(builder, sizes, [example, *others], subject.bounds)
    for index, tensor in enumerate(inputs):
        recorder.track(tensor, builder.input(f"in{index}", TensorType.of(tensor)))

    with rolled_back(subject.root):
        before = snapshot(subject.root)
        with failure_as_finding(locator, recorder), whole_operators(), announce_export():
            with (
                recorder,
                recorder.listening(),
                PythonEscapes(recorder),
                replaying_torchscript(locator),
                module_patches(subject.root, disabled) as applied,
            ):
                result, extras = subject.run(_runner(subject, locator), inputs)
            outputs, real_shapes = recorder.results(list(tensors_in((result, extras))))
            builder.graph.output(outputs)
        changes = changed_leaves(before, snapshot(subject.root), recorder.has_written)
        recorder.release_written()
    locator.outermost = None
    results = Structure(result, keep_objects=False)
    return Captured(
        recorder.program,
        results,
        recorder.frozen,
        applied.calls,
        applied.findings,
        bool(changes),
        real_shapes,
    )


def fakes_of(
    example: Sequence[Tensor], axes: Sequence[tuple[int, int]], sizes: Sizes
) -> list[Tensor]:
    shapes = [list(tensor.shape) for tensor in example]
    for index, axis in axes:
        shapes[index][axis] = sizes.new_size(index, axis, shapes[index][axis])
    types = [TensorType(tuple(s), x.dtype) for s, x in zip(shapes, example, strict=True)]
    return [sizes.fake(tensor_type) for tensor_type in types]


def _runner(subject: Subject, locator: Locator) -> Callable[..., Any]:
    model: Any = subject.function
    if subject.is_foreign:
        return partial(model.replay, partial(setattr, locator, "replaying"))
    return partial(replay_exported, model, locator) if subject.is_exported else model


@contextmanager
def failure_as_finding(locator: Locator, recorder: ModelRecorder) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        finding = Finding(
            "capture-failed",
            "the model runs in PyTorch, but could not be recorded",
            origin=locator.of_error(error),
            why=summarize(error),
            next="replace the function at this line with a module patch",
        )
        raise CaptureError(finding, recorder) from error
