"""A script's own trace, where stock pnnx converts it correctly.

It has what a lowered trace cannot: the sizes that the script gives pnnx later, and the very layers
that it had before.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patcher.api.stock.pinned_axes import misleading_axes
from patcher.bundle.files import Files
from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.capture.state import rolled_back
from patcher.errors import PatcherError
from patcher.graph.ir import family_of
from patcher.lowering.loops.recurrences import replace_recurrences
from patcher.pipeline.frame import framed
from patcher.pipeline.proving import proved
from patcher.pipeline.verify import foreign_files
from patcher.precision.choosing import failing_trial, prediction
from patcher.precision.simulation import simulate_fp16
from patcher.report.summary import Report
from patcher.sources.options import Options
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks
from patcher.toolchain import pnnx_runner
from patcher.toolchain.emit import quiet_torchscript
from patcher.verify.faults import fault_findings
from patcher.verify.requirements import Matches

_PATIENCE = 120.0  # seconds; stock pnnx hangs on some graphs


def proved_stock_trace(
    subject: Subject, options: Options, make: Callable[[], Any]
) -> tuple[Any, Report] | None:
    options = replace(options, timeout=min(options.timeout, _PATIENCE))
    try:
        with framed(subject, options) as (journal, workspace):
            captured, folder = capture_all_sizes(subject, options.disable), workspace.folder
            risks = half_risks(captured.program, subject.examples[0])
            if journal.report.findings or risks or _gains_by_lowering(captured):
                return None
            with rolled_back(subject.root, watch_writes=False), quiet_torchscript():
                traced = make()
            traced.save(folder / pnnx_runner.TRACE)
            examples = subject.examples[: 2 if subject.dynamic_axes else 1]
            with pnnx_runner.running_pnnx(folder, examples, (), options.timeout) as wait:
                net = wait()
            param = folder / pnnx_runner.SCRATCH_NAMES["ncnnparam"]
            files, cases = foreign_files(subject, param, options, folder)
            (tests,), here = cases.sets, workspace.here
            report = proved(files, [Matches.on(here, tests, options.tolerances)], workspace).report
            simulated = Files.of_net(simulate_fp16(net), files.manifest.graphs[0], folder)
            spoilt, _ = failing_trial(
                simulated, prediction(tests, options.tolerances, here), workspace
            )
            if spoilt or fault_findings(files, here, tests.trials[0]):
                return None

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
