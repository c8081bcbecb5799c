"""The way through, up to pnnx: reference, capture, lowering, and the checks that need no ncnn."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from patcher.capture.capture import Captured
from patcher.capture.dynamic import capture_all_sizes
from patcher.capture.state import borrowed
from patcher.errors import ExportError, PatcherError, UsageError, nearest_hint, summarize
from patcher.graph.ir import Program
from patcher.lowering.blobs import blob_findings
from patcher.lowering.loops import recurrences
from patcher.lowering.passes import lower
from patcher.lowering.rules import load_rules
from patcher.options import Options
from patcher.plugins import MODULE_PATCHES, RULES, load_plugins
from patcher.report.findings import Finding, merge_repeats
from patcher.report.summary import AppliedPatch, Report
from patcher.sources.structure import Structure
from patcher.sources.subject import Subject
from patcher.verify.frozen import frozen_findings
from patcher.verify.in_torch import run_in_torch
from patcher.verify.integers import integer_findings
from patcher.verify.judge import Judge
from patcher.verify.locating import Route
from patcher.verify.size_conditions import size_findings
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, Trial, example_trials


@dataclass(frozen=True)
class Draft:
    """A lowered model that has met only its examples. That is enough for pnnx to start."""

    subject: Subject
    captured: Captured
    program: Program
    examples: list[Trial]
    report: Report


@dataclass(frozen=True)
class Prepared:
    """A lowered model, with all that it takes to verify it."""

    subject: Subject
    captured: Program
    program: Program
    results: Structure
    judge: Judge
    fresh: FreshTrials
    report: Report

    def verify_in_torch(self, options: Options) -> None:
        results = [run_in_torch(self.program, inputs) for inputs in self.judge.inputs]
        route = Route(self.subject, self.captured, self.program)
        self.judge.require_match(results, options.tolerance_for(False), "the patched model", route)


@contextmanager
def prepared(subject: Subject, options: Options) -> Iterator[Prepared]:
    with reporting(subject, options) as report:
        yield with_fresh_trials(make_draft(subject, options, report), options)


@contextmanager
def reporting(subject: Subject, options: Options) -> Iterator[Report]:
    """The model stays borrowed during the block, and an error there gains the report so far."""
    report = Report(findings=list(load_plugins()))
    _check_patch_names(options.disable)
    with borrowed(subject.root) as findings:
        report.findings += findings
        try:
            yield report
        except ExportError as error:
            error.findings[:] = merge_repeats(error.findings + report.findings)
            error.report = report
            raise
        except PatcherError:
            raise
        except Exception as error:
            message = "pnnx-patcher itself failed on this model; please report it"
            log = "".join(traceback.format_exception(error))
            finding = Finding("internal-error", message, why=summarize(error), log=log)
            raise ExportError([finding, *report.findings]) from error
    report.findings = merge_repeats(report.findings)


def make_draft(subject: Subject, options: Options, report: Report) -> Draft:
    options.on_step("Running the model")
    trials = example_trials(subject)

    options.on_step("Capturing the graph")
    captured = capture_all_sizes(subject, options.disable)
    names = output_names(captured.results)
    report.findings += captured.findings + _result_findings(captured, trials[0])
    report.findings += blob_findings(captured.program, subject.names, names)

    if findings := size_findings(subject, captured.program, trials):
        raise ExportError(findings)

    options.on_step("Lowering the graph")
    lowered = lower(captured.program, options.disable)
    report.findings += lowered.findings or size_findings(subject, lowered.program, trials)
    report.patches += [AppliedPatch(p.name, p.why, n) for p, n in captured.patches.items()]
    report.patches += lowered.applied
    report.findings += integer_findings(captured.program, subject.examples[0], subject.names)
    return Draft(subject, captured, lowered.program, trials, report)


def with_fresh_trials(draft: Draft, options: Options) -> Prepared:
    """Raises for the draft's errors only now, so that one run reports them all."""
    subject, captured, report = draft.subject, draft.captured, draft.report
    options.on_step("Running the model on other inputs")
    fresh = FreshTrials(subject, captured.program, draft.examples[0])
    trials = draft.examples + fresh.run()
    report.findings += frozen_findings(subject, captured, trials, fresh)
    notes = sorted(subject.reference_notes)
    report.findings += [Finding("reference", note, "warning") for note in notes]
    if not report.ok:
        raise ExportError([])
    settled = [with_stable_ties(captured.program, trial) for trial in trials]
    if any(a is not b for a, b in zip(settled, trials, strict=True)):
        message = "topk or sort met equal values, whose order PyTorch leaves open"
        report.findings.append(Finding("ties", message, "warning", why="ncnn puts the first first"))
    judge = Judge(output_names(captured.results), settled)
    return Prepared(
        subject, captured.program, draft.program, captured.results, judge, fresh, report
    )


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


def _check_patch_names(names: tuple[str, ...]) -> None:
    load_rules()
    known = [*RULES.by_name, *MODULE_PATCHES.by_name, recurrences.NAME]
    for name in set(names).difference(known):
        raise UsageError(f"there is no patch named {name!r} to disable{nearest_hint(name, known)}")
