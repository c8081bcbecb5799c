"""A script's own trace, where stock pnnx converts it correctly.

It has what a lowered trace cannot: the sizes that the script gives pnnx later, and the very layers
that it had before.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.capture.state import rolled_back
from patcher.errors import PatcherError
from patcher.graph.ir import family_of
from patcher.lowering.loops.recurrences import replace_recurrences
from patcher.pipeline.reporting import reporting
from patcher.pipeline.verify import verify_files
from patcher.report.summary import Report
from patcher.sources.spec import ExportSpec
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks
from patcher.toolchain import pnnx_runner
from patcher.toolchain.emit import quiet_torchscript
from patcher.toolchain.files import scratch_folder
from patcher.verify.pinned_axes import misleading_axes

_PATIENCE = 120.0  # seconds; stock pnnx hangs on some graphs


def proved_stock_trace(
    subject: Subject, spec: ExportSpec, make: Callable[[], Any]
) -> tuple[Any, Report] | None:
    spec = replace(spec, timeout=min(spec.timeout, _PATIENCE))
    try:
        with reporting(subject, spec) as notes, scratch_folder(0) as folder:
            captured = capture_all_sizes(subject, spec.disable)
            risks = half_risks(captured.program, subject.examples[0])
            if notes.findings or risks or _gains_by_lowering(captured):
                return None
            with rolled_back(subject.root, watch_writes=False), quiet_torchscript():
                traced = make()
            traced.save(folder / pnnx_runner.TRACE)
            examples = subject.examples[: 2 if subject.dynamic_axes else 1]
            with pnnx_runner.running_pnnx(folder, examples, (), spec.timeout) as wait:
                wait()
            param = folder / pnnx_runner.SCRATCH_NAMES["ncnnparam"]
            report = verify_files(subject, param, spec, explains=False)

            def run(inputs: list[Tensor]) -> Any:
                args, kwargs = subject.arguments.call([x.clone() for x in inputs])
                with torch.no_grad(), torch.jit.optimized_execution(False):
                    return traced(*args, **kwargs)

            return None if misleading_axes(subject, run) else (traced, report)
    except PatcherError:  # the lowered trace is the answer to every fault of this route
        return None


def _gains_by_lowering(captured: Captured) -> bool:
    """What a run of the files on this CPU would not show."""
    calls = map(family_of, captured.program.live_nodes())
    return bool(
        captured.frozen
        or captured.patches
        or captured.changes_model
        or torch.ops.aten.grid_sampler in calls  # pnnx's form is unsafe off x86
        or replace_recurrences(captured.program)[1]
    )
