"""Names the stage at which a result went wrong, and the first layer that diverges there."""

import runpy
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patcher.bundle.files import Files
from patcher.capture.capture import capture
from patcher.capture.reference import run_reference
from patcher.capture.state import rolled_back
from patcher.devices.device import Device
from patcher.diagnose.divergence import Divergence, Run, Step, first_divergence, run_of
from patcher.diagnose.reproduction import save_reproduction
from patcher.errors import ExportError
from patcher.graph.ir import Program
from patcher.lowering.passes import lower
from patcher.net.limits import scale_of
from patcher.net.weights import is_stored_in
from patcher.plugins import MODULE_PATCHES
from patcher.report.findings import Finding
from patcher.sources.structure import tensors_in
from patcher.sources.subject import Subject
from patcher.toolchain import pnnx_runner
from patcher.torch_private import stock_trace
from patcher.verify.compare import Results
from patcher.verify.distance import error_between
from patcher.verify.in_torch import run_in_torch
from patcher.verify.rounding_noise import rounding_noise
from patcher.verify.test_set import TestSet, Verdict
from patcher.verify.trials import Trial, as_arrays

Inputs = Sequence[Tensor]

_SAME_FAULT = 1e-2
_LARGEST_NOISE = 0.1
_ROUNDING = (
    "if the model amplifies rounding, as a choice between near-equal values does, raise "
    "`tolerance`; else report it"
)


@dataclass(frozen=True)
class Route:
    """What was made on the way from the model. Parts that were not made are None."""

    subject: Subject
    captured: Program
    lowered: Program | None = None
    ncnn: tuple[Files, Device] | None = None
    trace: Callable[[], tuple[Any, Callable[[Inputs], Inputs]]] | None = None  # and how to feed it
    fp16: bool = False

    @property
    def program(self) -> Program:
        return self.lowered or self.captured


def route_of_stock_trace(subject: Subject, captured: Program) -> Route:
    """It can make the stock route's first step, to tell its faults from those of pnnx and ncnn."""

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = subject.root

        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(tensors_in(subject(inputs)))

    def trace() -> Any:
        with rolled_back(subject.root, watch_writes=False):
            return stock_trace(Flat(), tuple(subject.examples[0]), check_trace=False), tuple

    return Route(subject, captured, trace=trace)


def ncnn_run(files: Files, here: Device, inputs: Inputs) -> Run:
    manifest, steps = files.manifest, [Step.of(layer) for layer in files.layers]
    values: dict[Hashable, np.ndarray] = dict(here.blobs(files, [as_arrays(inputs)])[0].items())
    fed, taken = ([blob.blob for blob in side] for side in (manifest.inputs, manifest.outputs))
    return Run(steps, values, fed, taken, lambda x: is_stored_in(files.bin, x.float().numpy()))


def mismatches(
    verdict: Verdict, tests: TestSet, tolerance: float, runner: str, route: Route
) -> list[Finding]:
    """One for each output that fails. The first is located."""
    first, *others = (Finding("mismatch", f"in {runner}, {how}") for _, how in verdict.failures)
    trial = verdict.failures[0][0]

    def agrees(actual: Results) -> bool:
        return not tests.only([trial]).verdict([actual], tolerance).failures

    located = _located(first, route, trial, agrees, tolerance)
    return [_with_noise(located, route.captured, trial, verdict.worst), *others]


def _with_noise(finding: Finding, captured: Program, trial: Trial, error: float) -> Finding:
    """No stage is to blame for a small error that the model's own rounding would explain."""
    if not finding.stage or error > _LARGEST_NOISE:
        return finding
    pairs = zip(rounding_noise(captured, trial.inputs), trial.expected, strict=False)
    noise = max((moved / (scale_of(x) or 1) for moved, x in pairs), default=0)
    if not error / 4 < noise < 1:
        return finding
    why = f"the model amplifies rounding: in PyTorch, shaking the last bits moves it by {noise:.2g}"
    lines = [why, *finding.why.splitlines()[1:]]
    advice = ["raise `tolerance`, if results this unsteady will do", *finding.next.splitlines()[1:]]
    return replace(finding, why="\n".join(lines), next="\n".join(advice))


def _located(
    finding: Finding,
    route: Route,
    trial: Trial,
    agrees: Callable[[Results], bool],
    tolerance: float,
) -> Finding:
    """`finding` is a mismatch on `trial`, and `agrees` judges other results for it."""
    with rolled_back(route.subject.root):
        repeats = [as_arrays(run_reference(route.subject, trial.inputs)) for _ in range(2)]
    if not all(map(agrees, repeats)):
        why = "the model itself gives other results each time: it keeps state, or is random"
        advice = "pass the state or the noise in as an input, and return the new state"
        return replace(finding, why=why, next=advice)
    stage, why, advice, compared = _stage(route, trial.inputs, agrees)
    divergence, run = None, None
    with suppress(ExportError, RuntimeError):  # what failed as a whole may not run in parts either
        run, references = compared()
        divergence = first_divergence(run, references, trial.inputs, tolerance)
    folder = save_reproduction(route.ncnn[0] if route.ncnn else None, trial, tolerance, divergence)
    if folder:
        saved = "the inputs and a script that shows the fault" if route.ncnn else "the inputs"
        advice += f"\n{saved} are in {folder}"
    finding = replace(finding, stage=stage, why=f"stage {stage}: {why}", next=advice)
    return at_divergence(finding, divergence)


def at_divergence(finding: Finding, divergence: Divergence | None) -> Finding:
    if divergence is None:
        return finding
    step = divergence.step
    where = (
        f"{step.name} ({step.kind}) is the first to diverge: "
        f"the error is {divergence.before:.2g} before it and {divergence.after:.2g} after it"
    )
    why = "\n".join(filter(None, (finding.why, where)))
    return replace(finding, origin=divergence.origin, layer=step.name, why=why)


def _stage(
    route: Route, inputs: Inputs, agrees: Callable[[Results], bool]
) -> tuple[str, str, str, Callable[[], tuple[Run, list[Program]]]]:
    """The stage, what it means, what to do, and which run to compare with which graphs."""
    captured, lowered, ncnn = route.captured, route.lowered, route.ncnn
    is_captured_wrong = lowered and not agrees(run_in_torch(captured, inputs))
    if is_captured_wrong and route.subject.is_foreign:
        return (
            "patch",
            "the file gives other results in PyTorch than in onnxruntime",
            "if the output is all but zero, give a real example with input=; else report the file",
            lambda: (run_of(captured, inputs), [captured]),
        )
    if is_captured_wrong:
        return (
            "patch",
            "a module patch is wrong, or the model does part of its work outside PyTorch",
            "turn the applied module patches off with `disable`, one at a time",
            lambda: (run_of(captured, inputs), [_unpatched(route.subject, inputs)]),
        )
    if lowered and (ncnn is None or not agrees(run_in_torch(lowered, inputs))):
        return (
            "patch",
            "a rule is wrong or too coarse here",
            "turn your own rules off with `disable`; if it still differs, report the model",
            lambda: (run_of(lowered, inputs), [captured]),
        )
    assert ncnn
    stage = _stock_stage(route, *ncnn, inputs, agrees)
    why, advice = {
        "TorchScript": ("the trace differs from the model", "look for a value that tracing froze"),
        "pnnx": ("pnnx's own graph differs from the trace", "report it to pnnx"),
        "ncnn": ("the graph is right in PyTorch, and its ncnn layers are not", _ROUNDING),
    }[stage]
    if route.fp16 and stage == "ncnn":
        advice = "fp16 weights may be too coarse: convert with fp16=0, or raise `tolerance`"

    def compared() -> tuple[Run, list[Program]]:
        if lowered:
            return ncnn_run(*ncnn, inputs), [lowered]
        # The files may be stock pnnx's or ours.
        plain = capture(route.subject, inputs, ()).program
        ours = lower(plain)
        return ncnn_run(*ncnn, inputs), [plain] if ours.findings else [plain, ours.program]

    return stage, why, advice if lowered else "convert the model with pnnx-patcher", compared


def _unpatched(subject: Subject, inputs: Inputs) -> Program:
    return capture(subject, inputs, MODULE_PATCHES.by_name).program


def _stock_stage(
    route: Route, files: Files, here: Device, inputs: Inputs, agrees: Callable[[Results], bool]
) -> str:
    """pnnx can write its own graph as Python, which tells its faults from ncnn's."""
    folder = files.folder / "stages"
    folder.mkdir(exist_ok=True)

    def has_the_fault(result: Any) -> bool:
        pairs = zip(
            arrays := as_arrays(result), here.run(files, [as_arrays(inputs)])[0], strict=True
        )
        is_like_ncnn = all(
            error_between(a.ravel() * 1.0, b.ravel()) < _SAME_FAULT for a, b in pairs
        )
        return not agrees(arrays) and (is_like_ncnn or route.lowered is not None)

    # A stage that cannot be made again is not shown to be at fault.
    with suppress(Exception), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert route.trace
        traced, feed = route.trace()
        if has_the_fault(traced(*feed(inputs))):
            return "TorchScript"
        traced.save(str(folder / pnnx_runner.TRACE))
        running = pnnx_runner.running_pnnx(
            folder, [feed(inputs)], ("pnnxpy", "pnnxbin"), here.timeout
        )
        with suppress(ExportError), running as wait:  # an error is about the ncnn files
            wait()
        with chdir(folder):
            graph = runpy.run_path(pnnx_runner.SCRATCH_NAMES["pnnxpy"])["Model"]().eval()
        if has_the_fault(graph(*feed(inputs))):
            return "pnnx"
    return "ncnn"
