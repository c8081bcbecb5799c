"""Records paths until the schedule gives the model's answer on every case that it takes.

A case that breaks what every path assumes gets a path of its own, where that can serve other
inputs too. Paths share their graphs, so each costs only a list of steps.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from patcher.capture.pipelines.drawing import Seeded
from patcher.capture.pipelines.path import Path, Request, record_path
from patcher.errors import ExportError, PatcherError, summarize
from patcher.graph.host_calls import Claim
from patcher.graph.ir import type_of
from patcher.interface.preparing import output_names, result_findings
from patcher.interface.size_conditions import limits_of_tables
from patcher.partition.partition import Partition, partition
from patcher.partition.tape import Constants, Tape, tape_of
from patcher.report.findings import Finding, Origin, has_errors
from patcher.report.progress import step
from patcher.runtime.host import Unmet
from patcher.runtime.interpreter import NOT_EMPTY
from patcher.runtime.pipelines import CHOICE, NUMBER, TEXT
from patcher.runtime.schedule import Argument, Either, Host, Method, Step
from patcher.sources.memory import raise_if_out_of_memory
from patcher.sources.spec import FP32_TOLERANCE
from patcher.tasks.pipeline.cases import (
    Case,
    OtherCases,
    combination_of,
    is_answered,
    needed_cases,
)
from patcher.tasks.pipeline.entries import Entries, Entry
from patcher.tasks.pipeline.running import InTorch, Samples, Shaken
from patcher.verify.distance import error_between
from patcher.verify.spectra import is_sound, spectral_tolerance
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial

# Multiply-adds. Further cases are added while all runs together stay within the first, and a run
# past the second is hurried.
_WORK_FOR_CASES, _LONG_RUN = 1e11, 2e10
_STEADY = FP32_TOLERANCE / 4
_SAMPLES = 3
_MOST_SMALL_CASES = 8


@dataclass(frozen=True)
class Way:
    case: Case  # that it was recorded on
    path: Path
    tape: Tape


@dataclass
class Explored:
    """One function, and all that has been found out about it."""

    entry: Entry
    steering: dict[str, str] = field(default_factory=dict)  # arguments, each with how it shows
    cases: list[Case] = field(default_factory=list)
    ways: list[Way] = field(default_factory=list)
    forks: Counter[tuple[object, ...]] = field(default_factory=Counter)  # that have led to a path
    has_other_cases: bool = False
    # By output: how far a sound moves with the last bits of its phase. None until that is tried.
    unsteady: dict[int, float] | None = None

    @property
    def arguments(self) -> list[Argument]:
        return self.entry.arguments(self.steering)

    @property
    def free(self) -> set[str]:
        return {each.name for each in self.arguments if each.dtype in (NUMBER, TEXT)}

    @property
    def outputs(self) -> list[str]:
        return output_names(self.ways[0].path.results)

    def trial_of(self, case: Case, inputs: list[Tensor]) -> Trial:
        moves = (self.unsteady or {}).items()
        sounds = {place: spectral_tolerance(moved, case.is_needed) for place, moved in moves}
        return Trial(case.label, inputs, case.expected, sounds=sounds)

    def has_forked_at(self, claim: Claim) -> bool:
        return any(text == claim.text for _, text, _ in self.forks)


class _Again(Exception):
    """Something was learnt that changes the schedule."""


class Explorer:
    """Unless it `seeks_paths`, only the user's examples can lead to a further one."""

    def __init__(
        self,
        entries: Entries,
        disabled: Collection[str],
        seeks_paths: bool,
        by_shape: bool,
    ) -> None:
        self._root, self._disabled = entries.root, disabled
        self._seeks_paths, self._by_shape = seeks_paths, by_shape
        self._open_files, self._constants = set[str](), Constants()
        self._pins_counts = entries.are_pieces  # on every path, where they are 0 or 1
        self._at_phases = True  # until they prove steady
        self.tokenizers: dict[str, str] = {}  # the name of each, by its JSON
        self.each = [Explored(entry) for entry in entries.each]
        while True:
            try:
                self._explore()
                break
            except _Again:
                continue

    def _explore(self) -> None:
        for each in self.each:
            self._record_needed(each)
        step("Cutting the pipeline into graphs")
        ways = [(each, way) for each in self.each for way in each.ways]
        tapes, outputs = [way.tape for _, way in ways], [each.outputs for each, _ in ways]
        try:
            self.partition: Partition = partition(
                tapes, outputs, self._root, self._by_shape, self._at_phases
            )
        except ExportError as error:
            self._open([finding.origin for finding in error.findings])
            for each, way in (pair for pair in reversed(ways) if not pair[1].case.is_needed):
                self._drop(each, way.case)
            raise
        steps, work = iter(self.partition.steps), iter(self.partition.work)
        self.methods, self.samples = dict[str, Method](), Samples(_SAMPLES)
        for each in self.each:
            self.methods[each.entry.name] = _method_of(each, [*islice(steps, len(each.ways))])
        self._shake_phases()
        for each in self.each:
            method, most = self.methods[each.entry.name], max(islice(work, len(each.ways)))
            self._add_other_cases(each, most)
            for case in [*each.cases]:
                step(f"Running the schedule in PyTorch, on {case.label}")
                self._run(each, method, case, most > _LONG_RUN)
        if not (self._pins_counts or all(self.samples.drawn[x] for x in self.partition.graphs)):
            self._pins_counts = True  # some graph has met only empty tensors
            self._forget_paths()

    def _shake_phases(self) -> None:
        """The cuts at phases stay only if some sound follows their last bits."""
        if not any(x.block.makes_a_phase for x in self.partition.graphs.values()):
            return
        step("Finding out whether rounding sets a phase")
        for each in (each for each in self.each if each.unsteady is None):
            each.unsteady, method = {}, self.methods[each.entry.name]
            for case in [way.case for way in each.ways if way.case.is_needed]:
                runs = (x(self.partition, self.tokenizers, case.seed) for x in (InTorch, Shaken))
                with suppress(PatcherError, RuntimeError, IndexError):  # `_run` reports it
                    own, shaken = (run.results(method, case.values) for run in runs)
                    moved = dict(enumerate(map(error_between, own, shaken)))
                    each.unsteady |= {
                        n: x for n, x in moved.items() if x > _STEADY and is_sound(own[n])
                    }
        if not any(each.unsteady for each in self.each):
            self._at_phases = False
            raise _Again

    def _record_needed(self, each: Explored) -> None:
        if not each.cases:
            step("Running the pipeline")
            each.cases = needed_cases(each.entry, each.arguments, self._root)
        for case in (x for x in each.cases if x.is_needed):
            known = (combination_of(way.case.values, each.arguments) for way in each.ways)
            if combination_of(case.values, each.arguments) not in known:
                self._record(each, case)

    def _record(self, each: Explored, case: Case, is_small: bool = False) -> None:
        step(f"Capturing the pipeline on {case.label}")
        arguments = each.arguments
        varying = {x.name: case.values[x.name] for x in arguments if x.dtype != CHOICE}
        axes = [
            (x.name, n) for x in arguments for n, size in enumerate(x.shape or ()) if size == "?"
        ]
        noise = Seeded(case.seed, self._root.generators)
        request = Request(
            lambda given, at: each.entry.replay(case.values | dict(given), at),
            varying,
            axes,
            noise,
            is_small or self._pins_counts,
        )
        try:
            path = record_path(
                request, self._root, self._open_files, self._disabled, self.tokenizers
            )
        except ExportError as error:
            self._open([x.origin for x in error.findings if x.code in ("capture-failed", "loop")])
            self._steer(each, each.free if case.is_needed else (), error.findings[0].why)
            raise
        steering = path.steering | (set() if each.ways else path.untokenized)
        self._steer(each, steering, "Python reads it, and not only an operator or a tokenizer")
        pins = [x for x in path.conditions.values() if x.fixes_a_number] + path.guards * bool(axes)
        self._open([x.origin for x in pins if x.fixes_a_number and "a slice" not in x.text])
        findings = result_findings(path.results, case.expected)
        if any(type_of(x).dtype.is_complex for x in (*path.program.inputs, *path.program.outputs)):
            advice = "pass the real and imaginary parts, as torch.view_as_real gives them"
            findings.append(
                Finding("unsupported-blob", "an input or an output is complex", next=advice)
            )
        if each.ways and (names := output_names(path.results)) != each.outputs:
            message = f"the pipeline returns {names} on {case.label}, and else {each.outputs}"
            findings.append(Finding("output-dropped", message, next="stack them into one tensor"))
        if has_errors(findings):
            raise ExportError(findings)
        sizes = path.program.sizes
        shapes = [getattr(x, "shape", ()) for x in varying.values()]
        for limit in limits_of_tables(path.program, sizes.bind(shapes)):
            path.conditions[limit] = Claim(path.in_words(limit), Origin())
        each.ways.append(Way(case, path, tape_of(path, self._constants, not each.ways)))

    def _add_other_cases(self, each: Explored, work: int) -> None:
        if each.has_other_cases:
            return
        step("Running the pipeline on other inputs")
        each.has_other_cases, way = True, each.ways[0]
        room = int(_WORK_FOR_CASES // max(work, 1)) - len(each.cases)
        others = OtherCases(each.entry, each.arguments, [*each.cases], self._root)
        # No value can leak into a graph from fake tensors. Sizes and texts can, whatever it costs.
        is_varied = (
            way.path.program.sizes.symbols
            or way.path.counts
            or any(x.dtype == TEXT for x in each.arguments)
        )
        each.cases += islice(others.fresh(way.path), max(room, 2 if is_varied else 0))
        each.cases += others.for_other_paths(way.path) if self._seeks_paths else ()

    def _run(self, each: Explored, method: Method, case: Case, is_hurried: bool) -> None:
        """It drops a case that the files need not take, and will refuse."""
        has_path = any(way.case is case for way in each.ways)
        is_hurried = is_hurried and has_path and not case.is_probe
        watch = self.samples.note if has_path or not case.is_probe else lambda *_: None
        interpreter = InTorch(self.partition, self.tokenizers, case.seed, watch, is_hurried)
        try:
            results = interpreter.results(method, case.values)
        except Unmet as unmet:
            if is_hurried:
                return self._run(each, method, case, False)
            return self._fork(each, case, unmet.claim, has_path)
        except (PatcherError, RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            message = f"the recorded pipeline fails on {case.label}"
            return self._drop(each, case, Finding("mismatch", message, why=summarize(error)))
        if (case.is_probe and not has_path) or not is_answered(case, each.entry, self._root):
            return None if case.is_needed else self._drop(each, case)
        tests = TestSet(each.outputs, [each.trial_of(case, [])])
        for _, how in () if is_hurried else tests.verdict([results], FP32_TOLERANCE).failures:
            self._steer(each, each.free, f"with any value allowed, {how}")
            why = "Python keeps something of the example that differs here, such as a count"
            raise ExportError([Finding("mismatch", f"in the recorded pipeline, {how}", why=why)])
        return None

    def _fork(self, each: Explored, case: Case, text: str, has_path: bool) -> None:
        """For a case that breaks the claim with this text."""
        claim = self.claims(each).get(text) or Claim(text, Origin(), text == NOT_EMPTY)
        fork = combination_of(case.values, each.arguments), claim.text
        if case.is_probe and not claim.is_small_case:
            return self._drop(each, case)
        if not (case.is_needed or is_answered(case, each.entry, self._root)):
            return self._drop(each, case)
        self._open([claim.origin] if claim.fixes_a_number else [])
        places = [x for x in each.forks.elements() if (x[0], x[2]) == (fork[0], claim.origin)]
        is_new = len(places) < (_MOST_SMALL_CASES if claim.is_small_case else 1)
        may_fork = is_new and not (
            has_path or claim.fixes_a_number or text not in self._texts(each)
        )
        if may_fork and (case.is_needed or self._seeks_paths):
            each.forks[*fork, claim.origin] += 1
            try:
                self._record(each, case, claim.is_small_case)
            except ExportError:
                if case.is_needed:
                    raise
            else:
                raise _Again
        is_usual = (
            case.label == "random inputs" and text in self.claims(each) and not claim.is_small_case
        )
        is_loop = not (is_new or claim.is_small_case or case.is_probe or has_path)
        if (is_usual or is_loop) and self._seeks_paths:
            raise ExportError([_unfollowed(claim, case)])
        return self._drop(each, case, _unfollowed(claim, case))

    def claims(self, each: Explored) -> dict[str, Claim]:
        found = (x for way in each.ways for x in (*way.path.conditions.values(), *way.path.guards))
        return {claim.text: claim for claim in (*found, *self.partition.claims)}

    def _texts(self, each: Explored) -> set[str]:
        return {NOT_EMPTY, *self.claims(each)}

    def _drop(self, each: Explored, case: Case, finding: Finding | None = None) -> None:
        if case.is_needed and finding:
            raise ExportError([finding])
        each.cases.remove(case)
        if any(way.case is case for way in each.ways):
            each.ways = [way for way in each.ways if way.case is not case]
            raise _Again

    def _open(self, origins: Sequence[Origin]) -> None:
        """Numbers then stay symbolic in their files, so every path is recorded anew."""
        if files := {origin.file for origin in origins if origin.file} - self._open_files:
            self._open_files |= files
            self._forget_paths()

    def _forget_paths(self) -> None:
        for each in self.each:
            each.ways, each.forks = [], Counter()
        raise _Again

    def _steer(self, each: Explored, names: Collection[str], why: str) -> None:
        """These arguments then take only the values that were shown."""
        if names:
            each.steering |= dict.fromkeys(names, why)
            each.cases, each.ways, each.forks, each.has_other_cases = [], [], Counter(), False
            raise _Again


def _method_of(each: Explored, paths: Sequence[list[Step]]) -> Method:
    arguments = each.arguments
    chosen = [x for x in arguments if x.dtype == CHOICE]

    def guarded(way: Way, steps: list[Step]) -> list[Step]:
        pairs = zip(chosen, combination_of(way.case.values, arguments), strict=True)
        asked = [(x.name, place) for x, place in pairs if len(x.choices or ()) > 1]
        return [
            *(Host("require", [x], [], [f"a == {n}", f"{x} is a choice"]) for x, n in asked),
            *steps,
        ]

    first, *others = map(guarded, each.ways, paths)
    steps: list[Step] = [Either([first, *others])] if others else first
    return Method(each.entry.positional, each.outputs, steps, arguments)


def _unfollowed(claim: Claim, case: Case) -> Finding:
    is_size = ".shape[" in claim.text
    return Finding(
        "fixed-size" if is_size else "frozen-value",
        "a size that differs between the examples cannot stay dynamic"
        if is_size
        else "Python reads a value that follows the inputs, in a way that the files cannot follow",
        origin=claim.origin,
        why=f"they hold only while {claim.condition}, which {case.label} breaks",
        next="loop with `for` over a range or a tensor, and branch with torch.where",
    )
