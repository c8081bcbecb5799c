"""Finds the graph and the call at which a pipeline's error first grows."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from patcher.bundle.files import Files
from patcher.devices.child import sampled
from patcher.report.findings import Origin
from patcher.report.summary import Report
from patcher.verify.distance import error_between
from patcher.verify.proof import Evidence
from patcher.verify.requirements import Matches
from patcher.verify.trials import Trial

_GROWN = 0.1  # of the tolerance


def at_first_growth(
    in_torch: Callable[[Trial, Callable[..., None]], None],
    origins: Mapping[str, Origin],
    evidence: Evidence,
    files: Files,
) -> Report:
    """`in_torch` runs a trial, and tells a function of each call. `origins` are by graph."""
    asked, report = evidence.requirement, evidence.verdict.report
    if not (isinstance(asked, Matches) and evidence.verdict.failures):
        return report
    trial, wanted = evidence.verdict.failures[0][0], list[tuple[str, list[list[float]]]]()
    in_torch(trial, lambda graph, _, results: wanted.append((graph, [*map(sampled, results)])))
    totals, numbers, before = Counter(graph for graph, _ in wanted), Counter[str](), 0.0
    for (graph, exact), (other, got) in zip(
        wanted, asked.device.calls(files, trial.arrays), strict=False
    ):
        numbers[graph] += 1
        pairs = [*zip(map(np.array, exact), map(np.array, got), strict=False)]
        is_alike = graph == other and all(a.shape == b.shape for a, b in pairs)
        error = max(error_between(a, b) for a, b in pairs) if is_alike else np.inf
        if error > asked.tolerance * _GROWN:
            why = (
                f"the error first grows in the graph {graph}, at its call {numbers[graph]} of "
                f"{totals[graph]}: from {before:.2g} to {error:.2g}"
            )
            advice = (
                "each graph matches by itself, so a larger `tolerance` may be right for the whole"
            )
            located = [
                replace(x, origin=origins[graph], why=why, next=advice) for x in report.findings
            ]
            return replace(report, findings=located)
        before = max(before, error)
    return report
