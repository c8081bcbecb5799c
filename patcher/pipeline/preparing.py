"""The stages up to pnnx: the reference, capture, lowering, and the test set."""

from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.diagnose.locating import Route, mismatches
from patcher.errors import ExportError, raise_errors
from patcher.graph.claims import broken_claim
from patcher.graph.ir import Program, origin_of
from patcher.lowering.blobs import blob_findings
from patcher.pipeline.blob_roles import fed_back, mark_roles
from patcher.pipeline.guarding import lower_with_guards, own_guard_findings
from patcher.pipeline.purifying import capture_pure
from patcher.pipeline.widening import widened
from patcher.report.findings import Finding
from patcher.report.summary import AppliedPatch, Report
from patcher.sources.spec import ExportSpec
from patcher.sources.structure import Structure
from patcher.sources.subject import Subject
from patcher.verify.assumptions import claimed_assumptions, integer_assumptions
from patcher.verify.domains import domain_assumptions
from patcher.verify.frozen import judge_frozen
from patcher.verify.in_torch import TorchRunner
from patcher.verify.integers import integer_findings
from patcher.verify.size_conditions import size_findings
from patcher.verify.test_set import TestSet
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, Trial, example_trials


@dataclass(frozen=True)
class Lowered:
    """An entry point as a graph that pnnx converts."""

    subject: Subject
    captured: Captured
    program: Program
    examples: list[Trial]
    others: list[Trial] | None  # None until the model has met fresh inputs
    fed_back: dict[int, int]

    @property
    def results(self) -> Structure:
        return self.captured.results


@dataclass(frozen=True)
class Prepared:
    """A lowered entry point, with all that it takes to verify it."""

    subject: Subject
    captured: Program
    program: Program
    results: Structure
    tests: TestSet
    fresh: FreshTrials
    fed_back: dict[int, int]  # the model's own inputs that are state, each with its output


def capture_and_lower(
    subject: Subject, spec: ExportSpec, report: Report, has_loader: bool = True, widen: bool = False
) -> Lowered:
    """Most errors are only added to the report, so that one run tells of them all.

    State, noise and guards need a loader to look after them, which a bare trace has not.
    """
    spec.on_step("Running the model")
    given, others, known = subject, None, len(report.findings)
    examples = example_trials(subject, carries_state=has_loader)

    spec.on_step("Capturing the graph")
    if has_loader:
        subject, captured = capture_pure(subject, spec)
    else:
        captured = capture_all_sizes(subject, spec.disable)
    _require_claims(subject, captured.program)
    examples = examples if subject is given else example_trials(subject)
    if widen and subject is given and not size_findings(subject, captured.program, examples):
        subject, captured, examples = widened(subject, captured, examples, spec)
    graph, names = captured.program, _all_output_names(subject, captured)
    report.findings += captured.findings + _result_findings(captured, examples[0])
    report.findings += own_guard_findings(subject)
    report.findings += blob_findings(graph, subject.names, names)
    if findings := size_findings(subject, graph, examples):
        raise ExportError(findings)
    report.findings += integer_findings(graph, subject.examples[0], subject.names)
    state = fed_back(spec.state, subject.names, names, graph)

    assumptions = integer_assumptions(graph, subject) + claimed_assumptions(graph)
    assumptions += domain_assumptions(graph)
    if captured.frozen:
        spec.on_step("Running the model on other inputs")
        fresh = FreshTrials(subject, graph, examples[0])
        others = fresh.run()
        findings, steady = judge_frozen(subject, captured, examples + others, fresh)
        if has_loader and _reads_a_size(subject, captured, findings):
            del report.findings[known:]
            return capture_and_lower(given.counted(spec.max_count), spec, report)
        report.findings += findings
        assumptions += steady

    spec.on_step("Lowering the graph")
    wanted = assumptions if report.ok else []
    lowering, guards = lower_with_guards(graph, wanted, spec, report, has_loader)
    subject, examples = subject.extended(guards), guards.expected_of(examples)
    mark_roles(graph, subject, state, names)
    report.findings += lowering.findings or size_findings(subject, lowering.program, examples)
    report.patches += [AppliedPatch(p.name, p.why, n) for p, n in captured.patches.items()]
    report.patches += lowering.applied
    others = others and guards.expected_of(others)
    return Lowered(subject, captured, lowering.program, examples, others, state)


def _reads_a_size(subject: Subject, captured: Captured, findings: list[Finding]) -> bool:
    """Whether an integer that could not stay frozen may do as a count."""
    failed = {finding.origin for finding in findings if finding.severity == "error"}
    integers = (item for item in captured.frozen if type(item.value) is int or item.is_shape)
    return not subject.bounds and any(x.origin in failed for x in integers)


def _require_claims(subject: Subject, program: Program) -> None:
    for example in subject.examples:
        if claim := broken_claim(program, example):
            message = f"an example breaks the assumption that {claim.args[1]}"
            raise ExportError([Finding("guard", message, origin=origin_of(claim))])


def with_test_set(lowered: Lowered, spec: ExportSpec, report: Report) -> Prepared:
    """Raises for every error so far."""
    subject, captured = lowered.subject, lowered.captured
    fresh = FreshTrials(subject, captured.program, lowered.examples[0])
    if (others := lowered.others) is None and report.ok:
        spec.on_step("Running the model on other inputs")
        others = fresh.run()
    notes = sorted(subject.reference_notes)
    report.findings += [Finding("reference", note, "warning") for note in notes]
    raise_errors(report)
    trials = lowered.examples + (others or [])
    settled = [with_stable_ties(captured.program, trial) for trial in trials]
    if any(a is not b for a, b in zip(settled, trials, strict=True)):
        message = "topk or sort met equal values, whose order PyTorch leaves open"
        report.findings.append(Finding("ties", message, "warning", why="ncnn puts the first first"))
    tests = TestSet(_all_output_names(subject, captured), settled)
    return Prepared(
        subject, captured.program, lowered.program, captured.results, tests, fresh, lowered.fed_back
    )


def prove_in_torch(
    subject: Subject, spec: ExportSpec, report: Report, has_loader: bool = True
) -> Prepared:
    """All that can be proved without pnnx."""
    prepared = with_test_set(capture_and_lower(subject, spec, report, has_loader), spec, report)
    subject = prepared.subject
    runner, tolerance = TorchRunner(prepared.program), spec.tolerance_for(False)
    if (verdict := prepared.tests.run(runner, tolerance)).failures:
        route = Route(subject, prepared.captured, prepared.program)
        raise ExportError(mismatches(verdict, prepared.tests, tolerance, runner.name, route))
    return prepared


def output_names(results: Structure) -> list[str]:
    """All different, though `{"a.b": x, "a": {"b": y}}` gives two tensors one path."""
    names: list[str] = []
    for path in results.names:
        name = path if path[:1].isalpha() else f"output.{path}".rstrip(".")
        numbered = (f"{name}.{number}" for number in count(2))
        names.append(next(each for each in chain([name], numbered) if each not in names))
    return names


def _all_output_names(subject: Subject, captured: Captured) -> list[str]:
    return [*output_names(captured.results), *(extra.name for extra in subject.extra_outputs)]


def _result_findings(captured: Captured, example: Trial) -> list[Finding]:
    if not captured.results.names:
        raise ExportError([Finding("no-output", "the model returns no tensor")])
    findings = [
        Finding(
            "output-dropped",
            f"the output {name} is a {kind}, whose tensors the files could not give",
            next="return them in a tuple or a dict, or leave it out, as use_cache=False does",
        )
        for name, kind in captured.results.objects.items()
    ]
    if all(values.size and np.isnan(values).all() for values in example.expected):
        message = "the model returns only NaN for the example, so nothing can be proved"
        findings.append(Finding("unverifiable", message, next="give an example in its domain"))
    return findings
