"""`trace`. Its result goes to stock pnnx, so what is proved is pnnx's net, with no pass."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from patcher.api.patched_model import Adapter
from patcher.api.stock.own_trace import proved_stock_trace
from patcher.api.stock.pinned_axes import pin_misleading_axes
from patcher.api.stock.traces import as_saved
from patcher.bundle.files import Files
from patcher.errors import Journal
from patcher.graph.ir import type_of
from patcher.interface.preparing import Lowered
from patcher.pipeline.check import proved_in_torch
from patcher.pipeline.frame import framed
from patcher.pipeline.part import lower_part, through_pnnx
from patcher.pipeline.proving import proved, require_right_graph
from patcher.precision.choosing import SIMULATION, failing_trial, prediction
from patcher.precision.simulation import simulate_fp16
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.shapes.examples import subject_for
from patcher.sources.options import Options, taking
from patcher.sources.source import Source
from patcher.sources.subject import Subject
from patcher.targets.registry import Targets
from patcher.tasks.plan import Part
from patcher.toolchain.converting import AS_TRACED
from patcher.toolchain.emit import avoid_faults_in_trace, blob_inputs, trace_program
from patcher.toolchain.pnnx_runner import input_shape
from patcher.toolchain.shown_sizes import shown_blobs
from patcher.torch_private import stock_trace
from patcher.verify.proof import Workspace
from patcher.verify.requirements import Matches

_SPOILT_BY_FP16 = Finding(
    "fp16",
    "on a phone ncnn computes in fp16, which would spoil what pnnx makes of this trace",
    why=f"it is predicted by {SIMULATION}, and a trace cannot keep layers in fp32",
    next="use `patcher.export`; or, if your program turns off use_fp16_packed, use_fp16_storage "
    "and use_fp16_arithmetic, pass check_trace=False",
)


def tracer(for_scripts: bool) -> Callable[..., Any]:
    """A script was written for stock torch, and may rely on its habits."""

    @taking("tolerance timeout disable")
    def trace(
        func: Any,
        example_inputs: Any = None,
        optimize: bool | None = None,
        check_trace: bool = True,
        check_inputs: Sequence[Any] | None = None,
        check_tolerance: float = 1e-5,
        strict: bool = True,
        _force_outplace: bool = False,
        _module_class: Any = None,
        _compilation_unit: Any = None,
        example_kwarg_inputs: dict[str, Any] | None = None,
        _store_inputs: bool = True,
        *,
        inputs2: Any = None,
        **keywords: Any,
    ) -> torch.jit.ScriptModule:
        """A trace of `func` that stock pnnx converts. Takes the arguments of `torch.jit.trace`.

        It is proved in ncnn first, or only in PyTorch if `check_trace` is false. Sizes are fixed,
        unless `inputs2` or one of `check_inputs` has other ones.
        """
        inputs = example_inputs if example_kwarg_inputs is None else example_kwarg_inputs
        subject = subject_for(Source(func, "", None, inputs, inputs2, check_inputs or ()))
        options = Options.of(fp16=False, **keywords)
        habits = dict(example_kwarg_inputs=example_kwarg_inputs, check_trace=False, strict=strict)
        stock = partial(stock_trace, func, example_inputs, **habits)
        may_be_stock = for_scripts and check_trace and isinstance(func, torch.nn.Module)
        found = proved_stock_trace(subject, options, stock) if may_be_stock else None
        traced, report = found or _lowered_trace(subject, options, check_trace, strict, for_scripts)
        for finding in report.findings:
            warnings.warn(str(finding), stacklevel=3)
        vars(traced)["report"] = report
        return traced

    return trace


trace = tracer(for_scripts=False)


def _lowered_trace(
    subject: Subject, options: Options, in_ncnn: bool, strict: bool, for_scripts: bool
) -> tuple[Any, Report]:
    with framed(subject, options) as (journal, workspace):
        part = Part("", subject)
        ready = (
            lower_part(part, options.capture, False)
            if in_ncnn
            else proved_in_torch(part, options, False)
        )
        journal.add(ready.report)
        if ready.report.ok:
            pin_misleading_axes(subject, ready.program)
            avoid_faults_in_trace(ready.program)
        saved = partial(as_saved, ready, may_return_dict=not strict)
        if in_ncnn:
            traced = _proved_in_ncnn(ready, saved, options, journal, workspace)
        else:
            traced = saved(trace_program(ready.program, subject.examples[0]))
        journal.add(_changed_inputs(ready) + _changed_second_shape(ready))
    # The trace itself fails at a size that it would get wrong.
    Adapter(ready, checks_sizes=not for_scripts).attach(traced)
    return traced, journal.report


def _proved_in_ncnn(
    lowered: Lowered,
    saved: Callable[[Any], Any],
    options: Options,
    journal: Journal,
    workspace: Workspace,
) -> Any:
    built, here = through_pnnx(lowered, [AS_TRACED], workspace, saved), workspace.here
    journal.add(built.prepared.report)
    ports, tests = built.ports(built.valid), built.prepared.tests
    files = Files.of_net(built.net, ports, workspace.folder)
    require_right_graph(files, tests, built.route, options, Targets([]), workspace)
    journal.add(proved(files, [Matches.on(here, tests, options.tolerances)], workspace).report)
    simulated = Files.of_net(simulate_fp16(built.net), ports, workspace.folder)
    if failing_trial(simulated, prediction(tests, options.tolerances, here), workspace)[0]:
        journal.add([_SPOILT_BY_FP16])
    journal.stop_at_errors()
    return built.saved()


def _changed_inputs(ready: Lowered) -> list[Finding]:
    example = ready.subject.examples[0]
    rows = zip(ready.subject.names, example, ready.program.inputs, strict=True)
    changed = [name for name, x, node in rows if x.dtype != type_of(node).dtype or x.ndim == 0]
    finding = Finding(
        "input-changed",
        f"the trace takes {', '.join(changed)} as float32 with at least one axis, as ncnn needs",
        "warning",
        next=f"give pnnx 'inputshape={input_shape(blob_inputs(ready.program, example))}', or none",
    )
    return [finding] if changed else []


def _changed_second_shape(ready: Lowered) -> list[Finding]:
    if not ready.subject.dynamic_axes:
        return []
    given = ready.subject.examples[:2]
    shown = input_shape(shown_blobs(ready.program, given)[1])
    finding = Finding(
        "input-changed",
        "a size that can vary is equal in both examples, and pnnx would take it for fixed",
        "warning",
        next=f"give pnnx 'inputshape2={shown}'",
    )
    return [] if shown == input_shape(blob_inputs(ready.program, given[1])) else [finding]
