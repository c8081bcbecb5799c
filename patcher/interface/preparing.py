"""The stages up to pnnx: capture, lowering, and the test set.

Most errors are only put in a stage's report, so that one run tells of them all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.errors import ExportError, Journal
from patcher.graph.claims import broken_claim
from patcher.graph.ir import Program, origin_of
from patcher.interface.assumptions import Assumption, claimed_assumptions, integer_assumptions
from patcher.interface.domains import domain_assumptions
from patcher.interface.frozen import judge_frozen
from patcher.interface.guards import lower_with_guards, with_guard_findings
from patcher.interface.integers import integer_findings
from patcher.interface.pure import capture_pure
from patcher.interface.roles import fed_back, mark_roles
from patcher.interface.size_branches import widened
from patcher.interface.size_conditions import size_findings
from patcher.lowering.blobs import blob_findings
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.report.summary import AppliedPatch, Report
from patcher.runtime.manifest import COUNT, GUARD
from patcher.sources.spec import CaptureOptions
from patcher.sources.structure import Structure
from patcher.sources.subject import Subject
from patcher.verify.test_set import TestSet
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, Trial, example_trials

GUESSED = "a size follows the values, and has no bound"


@dataclass(frozen=True)
class Recorded:
    """A part as a pure graph of PyTorch's operators."""

    subject: Subject
    captured: Captured
    examples: list[Trial]
    others: list[Trial] | None  # None until the model has met fresh inputs
    assumptions: list[Assumption]
    reads_a_size: bool  # an integer that cannot stay frozen may do as a count
    report: Report


@dataclass(frozen=True)
class Lowered:
    """A part as a graph that pnnx converts."""

    subject: Subject
    captured: Program
    program: Program
    results: Structure
    examples: list[Trial]
    others: list[Trial] | None
    fed_back: dict[int, int]  # the model's own inputs that are state, each with its output
    report: Report


@dataclass(frozen=True)
class Prepared(Lowered):
    """With all that it takes to verify it."""

    tests: TestSet
    fresh: FreshTrials


def record(given: Subject, options: CaptureOptions, has_loader: bool, widen: bool) -> Recorded:
    """State, noise and guards need a loader to look after them, which a bare trace has not."""
    step("Running the model")
    subject, examples = given, example_trials(given, carries_state=has_loader)
    step("Capturing the graph")
    if has_loader:
        subject, captured = capture_pure(given, options)
    else:
        captured = capture_all_sizes(given, options.disable)
    _require_claims(subject, captured.program)
    examples = examples if subject is given else example_trials(subject)
    if widen and subject is given and not size_findings(subject, captured.program, examples):
        subject, captured, examples = widened(subject, captured, examples, options)
    graph, others, is_count = captured.program, None, False
    with Journal() as journal:
        journal.add(captured.findings + result_findings(captured.results, examples[0].expected))
        journal.add(_own_guard_findings(subject))
        journal.add(blob_findings(graph, subject.names, _all_names(subject, captured.results)))
        if findings := size_findings(subject, graph, examples):
            raise ExportError(findings)
        journal.add(integer_findings(graph, subject.examples[0], subject.names))
        assumptions = integer_assumptions(graph, subject) + claimed_assumptions(graph)
        assumptions += domain_assumptions(graph)
        if captured.frozen:
            step("Running the model on other inputs")
            others = (fresh := FreshTrials(subject, graph, examples[0])).run()
            findings, steady = judge_frozen(subject, captured, examples + others, fresh)
            journal.add(findings)
            assumptions, is_count = assumptions + steady, _reads_a_size(subject, captured, findings)
    return Recorded(subject, captured, examples, others, assumptions, is_count, journal.report)


def lower_recorded(
    found: Recorded, state: Mapping[str, str], options: CaptureOptions, has_loader: bool
) -> Lowered:
    """`state` has each input that is state, with its next value. The report takes in `found`'s."""
    step("Lowering the graph")
    captured, graph = found.captured, found.captured.program
    names = _all_names(found.subject, captured.results)
    places = fed_back(state, found.subject.names, names, graph)
    wanted = found.assumptions if found.report.ok else []
    lowering, guards, findings = lower_with_guards(graph, wanted, options.disable, has_loader)
    subject, examples = found.subject.extended(guards), guards.expected_of(found.examples)
    mark_roles(graph, subject, places, names)
    findings = with_guard_findings(found.report.findings, findings)
    findings += lowering.findings or size_findings(subject, lowering.program, examples)
    patches = [AppliedPatch(patch.name, patch.why, n) for patch, n in captured.patches.items()]
    report = Report(findings, patches + lowering.applied)
    others = found.others and guards.expected_of(found.others)
    return Lowered(
        subject, graph, lowering.program, captured.results, examples, others, places, report
    )


def without_guesses(lowered: Lowered) -> Lowered:
    """It raises if an output is padded to a bound that only the examples suggest."""
    is_padded = any(extra.role == COUNT for extra in lowered.subject.extra_outputs)
    if is_padded and lowered.subject.bounds and lowered.subject.bounds.guessed:
        raise ExportError([Finding("unsupported-op", GUESSED)])
    return lowered


def with_test_set(lowered: Lowered) -> Prepared:
    """It raises for every error so far."""
    fresh = FreshTrials(lowered.subject, lowered.captured, lowered.examples[0])
    if (others := lowered.others) is None and lowered.report.ok:
        step("Running the model on other inputs")
        others = fresh.run()
    notes = [Finding("reference", x, "warning") for x in sorted(lowered.subject.reference_notes)]
    if errors := [finding for finding in lowered.report.findings if finding.is_error]:
        raise ExportError(errors + notes)
    trials = lowered.examples + (others or [])
    settled = [with_stable_ties(lowered.captured, trial) for trial in trials]
    if any(a is not b for a, b in zip(settled, trials, strict=True)):
        message = "topk or sort met equal values, whose order PyTorch leaves open"
        notes.append(Finding("ties", message, "warning", why="ncnn puts the first first"))
    tests = TestSet(_all_names(lowered.subject, lowered.results), settled)
    return Prepared(**vars(replace(lowered, report=Report(notes))), tests=tests, fresh=fresh)


def _own_guard_findings(subject: Subject) -> list[Finding]:
    """For the guards that a model brings with it."""
    claims = (extra.about for extra in subject.extra_outputs if extra.role == GUARD)
    check = "the runtime refuses other inputs"
    return [Finding("guard", f"the files assume that {x}", "warning", next=check) for x in claims]


def _reads_a_size(subject: Subject, captured: Captured, findings: list[Finding]) -> bool:
    failed = {finding.origin for finding in findings if finding.severity == "error"}
    integers = (item for item in captured.frozen if type(item.value) is int or item.is_shape)
    return not subject.bounds and any(x.origin in failed for x in integers)


def _require_claims(subject: Subject, program: Program) -> None:
    for example in subject.examples:
        if claim := broken_claim(program, example):
            message = f"an example breaks the assumption that {claim.args[1]}"
            raise ExportError([Finding("guard", message, origin=origin_of(claim))])


def output_names(results: Structure) -> list[str]:
    """All different, though `{"a.b": x, "a": {"b": y}}` gives two tensors one path."""
    names: list[str] = []
    for path in results.names:
        name = path if path[:1].isalpha() else f"output.{path}".rstrip(".")
        numbered = (f"{name}.{number}" for number in count(2))
        names.append(next(each for each in chain([name], numbered) if each not in names))
    return names


def _all_names(subject: Subject, results: Structure) -> list[str]:
    return [*output_names(results), *(extra.name for extra in subject.extra_outputs)]


def result_findings(results: Structure, expected: list[np.ndarray]) -> list[Finding]:
    if not results.names:
        raise ExportError([Finding("no-output", "the model returns no tensor")])
    findings = [
        Finding(
            "output-dropped",
            f"the output {name} is a {kind}, whose tensors the files could not give",
            next="return them in a tuple or a dict, or leave it out, as use_cache=False does",
        )
        for name, kind in results.objects.items()
    ]
    if all(values.size and np.isnan(values).all() for values in expected):
        message = "the model returns only NaN for the example, so nothing can be proved"
        findings.append(Finding("unverifiable", message, next="give an example in its domain"))
    return findings
