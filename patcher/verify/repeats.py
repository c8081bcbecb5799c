"""Finds outputs that change from run to run."""

from collections.abc import Callable, Sequence

import numpy as np

from patcher.report.findings import Finding, Origin
from patcher.toolchain.ncnn_runner import Backend, NcnnRunner
from patcher.verify.distance import error_between
from patcher.verify.test_set import TestSet

SEVERAL_THREADS = 4


def thread_counts() -> list[Backend]:
    return [Backend("one thread", 1), Backend(f"{SEVERAL_THREADS} threads", SEVERAL_THREADS)]


def repeat_findings(
    runner: NcnnRunner,
    tests: TestSet,
    times: int,
    tolerance: float,
    origin_of: Callable[[str], Origin],
) -> list[Finding]:
    """Other inputs run in between, because stale memory holds what the last run left there."""
    example, others = tests.trials[0], tests.trials[1:]
    trials = [t for turn in range(times) for t in (example, others[turn % len(others)])][:-1]
    inputs = [trial.arrays for trial in trials]
    results = runner.run(inputs)
    changes = {
        name: _largest_change(runs)
        for name, runs in zip(tests.names, zip(*results[::2], strict=True), strict=True)
    }
    if not any(changes.values()):
        failures = tests.only(trials).verdict(results, tolerance).failures
        return [Finding("mismatch", f"in ncnn on {runner.name}, {how}") for _, how in failures]
    blobs = runner.blobs(inputs)[::2]
    unsteady = (
        layer
        for layer in runner.files.layers
        if any(_largest_change([run[blob] for run in blobs]) for blob in layer.outputs if blobs[0])
    )
    layer = next(unsteady, None)
    why = (
        f"{layer.name} ({layer.kind}) is the first layer that changes"
        if layer
        else _STEADY_IN_PARTS
        if blobs[0]
        else ""
    )
    return [
        Finding(
            "unstable",
            f"on {runner.name}, {name} changes by {change:.2g} of its scale in {times} runs",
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
