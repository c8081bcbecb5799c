"""The stage from a lowered graph to a `Net`: the trace, and one run of pnnx."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from patcher.diagnose.locating import Route
from patcher.graph.ir import Program, constant_of, type_of
from patcher.net.net import Net
from patcher.pipeline.preparing import Lowered, Prepared, with_test_set
from patcher.report.summary import Report
from patcher.runtime.manifest import Manifest
from patcher.sources.spec import ExportSpec
from patcher.toolchain import pnnx_runner
from patcher.toolchain.emit import blob_inputs, trace_program
from patcher.toolchain.files import require_space, save_trace
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.process import warm_up_ncnn
from patcher.toolchain.shown_sizes import shown_blobs
from patcher.verify.describe import describe
from patcher.verify.runs import Runs
from patcher.verify.size_conditions import ValidSizes, hold_unvaried, valid_sizes

_COPIES_OF_WEIGHTS = 3  # in the scratch folder: the trace, pnnx's .bin, and ours


@dataclass(frozen=True)
class Built:
    """An entry point as a net. Its weights lie in `folder`, with all that pnnx wrote."""

    prepared: Prepared
    traced: Any
    saved: Any  # the same trace as pnnx read it, in which inputs and results may be nested
    net: Net
    valid: ValidSizes
    folder: Path
    timeout: float

    @property
    def route(self) -> Route:
        ready, feed = self.prepared, partial(blob_inputs, self.prepared.program)
        return Route(
            ready.subject, ready.captured, ready.program, trace=lambda: (self.traced, feed)
        )

    @property
    def batched_inputs(self) -> list[str]:
        blobs = self.manifest().inputs
        return [x.blob for x in blobs if x.batch_axis is not None and x.shape[x.batch_axis] != 1]

    def manifest(self, valid: ValidSizes | None = None) -> Manifest:
        ready, axes = self.prepared, pnnx_runner.batch_axes(self.folder)
        dtypes = [type_of(node).dtype for node in ready.program.inputs]
        names = ready.subject.names, ready.tests.names
        return describe(ready.captured, *names, dtypes, axes, valid or self.valid)

    def written(self, net: Net) -> Runs:
        """`net` is this one after any passes."""
        return Runs(NcnnFiles.write(net, self.manifest(), self.folder), self.timeout)


def through_pnnx(
    lowered: Lowered,
    spec: ExportSpec,
    side_files: Collection[str],
    folder: Path,
    report: Report,
    as_saved: Callable[[Lowered, Any], Any] = lambda lowered, traced: traced,
) -> Built:
    """The model meets its fresh inputs while pnnx runs."""
    if not report.ok:
        with_test_set(lowered, spec, report)  # which adds what it finds, and raises
    spec.on_step("Tracing")
    subject, program = lowered.subject, lowered.program
    traced = trace_program(program, subject.examples[0])
    shown = shown_blobs(program, subject.examples[: 2 if subject.dynamic_axes else 1])
    hold_unvaried(program, shown, subject.examples)
    folder.mkdir()
    require_space(folder, _COPIES_OF_WEIGHTS * (size := _bytes_of_constants(program)))
    save_trace(saved := as_saved(lowered, traced), folder / pnnx_runner.TRACE, size)
    with (
        pnnx_runner.running_pnnx(folder, shown, side_files, spec.timeout) as wait,
        _sparing_a_core(),
    ):
        prepared = with_test_set(lowered, spec, report)
        valid = valid_sizes(prepared.captured, program, prepared.tests.inputs)
        spec.on_step("Running pnnx")
        warm_up_ncnn()
        prepared.tests.work_out_scales()
        return Built(prepared, traced, saved, wait(), valid, folder, spec.timeout)


@contextmanager
def _sparing_a_core() -> Iterator[None]:
    """PyTorch's threads spin while they wait for one that has lost its core to pnnx."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads - 1, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _bytes_of_constants(program: Program) -> int:
    constants = map(constant_of, program.live_nodes())
    return sum(x.nbytes for x in constants if x is not None)
