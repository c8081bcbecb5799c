"""The stages up to pnnx: the reference, capture, lowering, and the test set."""

from dataclasses import dataclass

import numpy as np

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.diagnose.locating import Route, mismatches
from patcher.errors import ExportError, raise_errors
from patcher.graph.ir import Program
from patcher.lowering.blobs import blob_findings
from patcher.lowering.passes import lower
from patcher.report.findings import Finding
from patcher.report.summary import AppliedPatch, Report
from patcher.sources.spec import ExportSpec
from patcher.sources.structure import Structure
from patcher.sources.subject import Subject
from patcher.verify.frozen import frozen_findings
from patcher.verify.in_torch import TorchRunner
from patcher.verify.integers import integer_findings
from patcher.verify.size_conditions import size_findings
from patcher.verify.test_set import TestSet
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, Trial, example_trials


@dataclass(frozen=True)
class Lowered:
    """An entry point as a graph that pnnx converts. It has met only its examples."""

    subject: Subject
    captured: Captured
    program: Program
    examples: list[Trial]


@dataclass(frozen=True)
class Prepared:
    """A lowered entry point, with all that it takes to verify it."""

    subject: Subject
    captured: Program
    program: Program
    results: Structure
    tests: TestSet
    fresh: FreshTrials


def capture_and_lower(subject: Subject, spec: ExportSpec, report: Report) -> Lowered:
    """Most errors are only added to the report, so that one run tells of them all."""
    spec.on_step("Running the model")
    trials = example_trials(subject)

    spec.on_step("Capturing the graph")
    captured = capture_all_sizes(subject, spec.disable)
    names = output_names(captured.results)
    report.findings += captured.findings + _result_findings(captured, trials[0])
    report.findings += blob_findings(captured.program, subject.names, names)

    if findings := size_findings(subject, captured.program, trials):
        raise ExportError(findings)

    spec.on_step("Lowering the graph")
    lowering = lower(captured.program, spec.disable)
    report.findings += lowering.findings or size_findings(subject, lowering.program, trials)
    report.patches += [AppliedPatch(p.name, p.why, n) for p, n in captured.patches.items()]
    report.patches += lowering.applied
    report.findings += integer_findings(captured.program, subject.examples[0], subject.names)
    return Lowered(subject, captured, lowering.program, trials)


def with_test_set(lowered: Lowered, spec: ExportSpec, report: Report) -> Prepared:
    """Raises for every error so far."""
    subject, captured = lowered.subject, lowered.captured
    spec.on_step("Running the model on other inputs")
    fresh = FreshTrials(subject, captured.program, lowered.examples[0])
    trials = lowered.examples + fresh.run()
    report.findings += frozen_findings(subject, captured, trials, fresh)
    notes = sorted(subject.reference_notes)
    report.findings += [Finding("reference", note, "warning") for note in notes]
    raise_errors(report)
    settled = [with_stable_ties(captured.program, trial) for trial in trials]
    if any(a is not b for a, b in zip(settled, trials, strict=True)):
        message = "topk or sort met equal values, whose order PyTorch leaves open"
        report.findings.append(Finding("ties", message, "warning", why="ncnn puts the first first"))
    tests = TestSet(output_names(captured.results), settled)
    return Prepared(subject, captured.program, lowered.program, captured.results, tests, fresh)


def prove_in_torch(subject: Subject, spec: ExportSpec, report: Report) -> Prepared:
    """All that can be proved without pnnx."""
    prepared = with_test_set(capture_and_lower(subject, spec, report), spec, report)
    runner, tolerance = TorchRunner(prepared.program), spec.tolerance_for(False)
    if (verdict := prepared.tests.run(runner, tolerance)).failures:
        route = Route(subject, prepared.captured, prepared.program)
        raise ExportError(mismatches(verdict, prepared.tests, tolerance, runner.name, route))
    return prepared


def output_names(results: Structure) -> list[str]:
    return [name if name[:1].isalpha() else f"output.{name}".rstrip(".") for name in results.names]


def _result_findings(captured: Captured, example: Trial) -> list[Finding]:
    if not captured.results.names:
        raise ExportError([Finding("no-output", "the model returns no tensor")])
    findings = [
        Finding(
            "output-dropped",
            f"the output {name} is a {kind}, which is not exported",
            "warning",
            next="return its tensors in a tuple or a dict, if you need them",
        )
        for name, kind in captured.results.objects.items()
    ]
    if all(values.size and np.isnan(values).all() for values in example.expected):
        message = "the model returns only NaN for the example, so nothing can be proved"
        findings.append(Finding("unverifiable", message, next="give an example in its domain"))
    return findings
