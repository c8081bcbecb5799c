"""Finds outputs that change from run to run."""

from collections.abc import Callable, Sequence

import numpy as np

from patcher.report.findings import Finding, Origin
from patcher.toolchain.ncnn_files import NcnnFiles
from patcher.toolchain.ncnn_runner import Backend
from patcher.verify.judge import Judge
from patcher.verify.matching import error_between

SEVERAL_THREADS = 4


def thread_counts() -> list[Backend]:
    return [Backend("one thread", 1), Backend(f"{SEVERAL_THREADS} threads", SEVERAL_THREADS)]


def repeat_findings(
    files: NcnnFiles,
    judge: Judge,
    backend: Backend,
    times: int,
    tolerance: float,
    origin_of: Callable[[str], Origin],
) -> list[Finding]:
    """Other inputs run in between, because stale memory holds what the last run left there."""
    example, others = judge.trials[0], judge.trials[1:]
    trials = [t for turn in range(times) for t in (example, others[turn % len(others)])][:-1]
    inputs = [trial.inputs for trial in trials]
    results = files.run(inputs, backend)
    changes = {
        name: _largest_change(runs)
        for name, runs in zip(judge.names, zip(*results[::2], strict=True), strict=True)
    }
    if not any(changes.values()):
        failures = judge.verdict(results, tolerance, trials).failures
        return [Finding("mismatch", f"in ncnn on {backend.name}, {how}") for _, how in failures]
    blobs = files.blobs(inputs, backend)[::2]
    unsteady = (
        layer
        for layer in files.layers
        if any(_largest_change([run[blob] for run in blobs]) for blob in layer.outputs)
    )
    layer = next(unsteady, None)
    why = (
        f"{layer.name} ({layer.kind}) is the first layer that changes"
        if layer
        else _STEADY_IN_PARTS
    )
    return [
        Finding(
            "unstable",
            f"on {backend.name}, {name} changes by {change:.2g} of its scale in {times} runs",
            "error" if change > tolerance else "warning",
            origin_of(layer.name) if layer else Origin(),
            why,
            layer=layer.name if layer else "",
        )
        for name, change in changes.items()
        if change
    ]


_STEADY_IN_PARTS = "no layer changes while every blob is kept, which points to reused memory"


def _largest_change(runs: Sequence[np.ndarray]) -> float:
    return max(error_between(runs[0].ravel(), run.ravel()) for run in runs)
