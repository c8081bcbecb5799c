"""Runs the files on ncnn's Vulkan back end, in each of its precisions."""

from collections.abc import Callable, Sequence

from torch import Tensor

from patcher.errors import ExportError
from patcher.options import Options
from patcher.report.findings import Finding, Origin
from patcher.report.summary import Report, TargetResult
from patcher.targets.mending import Mender
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import Backend, vulkan_device
from patcher.toolchain.param import Layer
from patcher.verify.divergence import Divergence, Step
from patcher.verify.judge import Judge, Verdict
from patcher.verify.locating import at_divergence
from patcher.verify.matching import error_between

NAME = "ncnn-vulkan"
_FP32 = ("vulkan_compute",)
_STORAGE = (*_FP32, "fp16_packed", "fp16_storage")
MODES = (
    Backend("fp32", None, _FP32),
    Backend("fp16 storage", None, _STORAGE),
    Backend("fp16 arithmetic", None, (*_STORAGE, "fp16_arithmetic")),
)
_MOST_ROUNDS = 8


def check_on_vulkan(
    files: NcnnFiles,
    judge: Judge,
    options: Options,
    report: Report,
    origin_of: Callable[[str], Origin],
    mender: Mender | None,
) -> None:
    """With a `mender`, a layer that diverges is kept in fp32, and all the modes are run again."""
    if not (device := vulkan_device(files.folder, files.timeout)):
        report.targets.append(TargetResult(NAME, "not run", "there is no Vulkan device here"))
        report.findings.append(
            Finding("not-run", "no Vulkan device was found, so nothing ran on one", "warning")
        )
        return
    verdicts: dict[Backend, Verdict] = {}
    rounds = _MOST_ROUNDS if mender else 0
    while pending := [mode for mode in reversed(MODES) if mode not in verdicts]:
        mode = pending[0]
        options.on_step(f"Verifying on Vulkan with {mode.name}")
        tolerance = _tolerance(options, mode)
        verdicts[mode] = judge.verdict(files.run(judge.inputs, mode), tolerance)
        if verdicts[mode].failures and rounds and mender:
            inputs, rounds = verdicts[mode].failures[0][0].inputs, rounds - 1
            if mender.keep(_to_keep(files, inputs, mode, tolerance, mender)):
                verdicts.clear()
    findings = []
    for mode in MODES:
        for trial, how in verdicts[mode].failures[:1]:
            finding = Finding(
                "mismatch",
                f"on Vulkan with {mode.name}, {how}",
                stage="ncnn",
                next=_advice(mode, mender),
            )
            tolerance = _tolerance(options, mode)
            layer, before, after = _first_apart(files, trial.inputs, mode, tolerance)
            step = Step.of(layer)
            findings.append(
                at_divergence(finding, Divergence(step, origin_of(layer.name), before, after))
            )
    errors = (f"{mode.name} {max(e.error for e in verdicts[mode].errors):.2g}" for mode in MODES)
    report.targets.append(TargetResult(NAME, f"run on {device}", f"errors: {', '.join(errors)}"))
    if findings:
        raise ExportError(findings)


def _tolerance(options: Options, mode: Backend) -> float:
    return options.tolerance_for(options.fp16 or mode.options != _FP32)


def _advice(mode: Backend, mender: Mender | None) -> str:
    if not mender:
        return f"`convert --target {NAME}` keeps such layers in fp32"
    return f"turn off opt.use_{mode.options[-1]} for this net"


def _first_apart(
    files: NcnnFiles, inputs: Sequence[Tensor], mode: Backend, tolerance: float
) -> tuple[Layer, float, float]:
    """The layer at which the device leaves the CPU, with the errors before and after it."""
    cpu, device = files.blobs([inputs])[0], files.blobs([inputs], mode)[0]
    errors = {blob: error_between(cpu[blob], device[blob]) for blob in cpu}
    rows = [
        (
            layer,
            max(map(errors.__getitem__, layer.inputs), default=0),
            max(errors[b] for b in layer.outputs),
        )
        for layer in files.layers
        if layer.kind != "Input"
    ]
    beyond = (row for row in rows if row[2] > tolerance)
    return next(beyond, max(rows, key=lambda row: row[2] - row[1]))


def _to_keep(
    files: NcnnFiles, inputs: Sequence[Tensor], mode: Backend, tolerance: float, mender: Mender
) -> dict[str, str]:
    """The layer, or if it is in fp32 already, the nearest ones before it that round its inputs."""
    layer, _, error = _first_apart(files, inputs, mode, tolerance)
    why = f"on Vulkan with {mode.name}, {layer.name} is off by {error:.2g}"
    if layer.name not in mender.kept:
        return {layer.name: why}
    writers = {blob: each for each in files.layers for blob in each.outputs}
    pending, earlier, seen = list(layer.inputs), {}, set()
    while pending:
        if (writer := writers[pending.pop()]).name not in seen:
            seen.add(writer.name)
            earlier[writer.name] = ""
            if writer.name in mender.kept or writer.kind in ("Split", "Reshape", "Permute", "Crop"):
                pending += writer.inputs
    return earlier
