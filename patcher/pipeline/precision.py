"""The stage that decides which layers stay in fp32, and writes the files that are then proved."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from patcher.diagnose.layer_table import layer_origins
from patcher.errors import ExportError
from patcher.net import search
from patcher.net.exact import amplifying_layers, exact_layers
from patcher.net.kinds import is_product
from patcher.net.limits import weight_problem
from patcher.net.precision import Precision, Reason
from patcher.net.quantizing.own_scales import forms_with_own_scales
from patcher.net.simulation import simulate_fp16
from patcher.net.survey import shapes_in
from patcher.net.winograd import may_use_winograd, without_winograd
from patcher.pipeline.through_pnnx import Built
from patcher.report.findings import Finding, merge_repeats
from patcher.report.summary import KeptLayer, PrecisionSummary, Report
from patcher.runtime.manifest import STATE
from patcher.sources.spec import FP16_TOLERANCE, ExportSpec
from patcher.targets.target import Target
from patcher.toolchain.ncnn_files import Drafts
from patcher.toolchain.ncnn_runner import Backend
from patcher.verify.runs import Requirement, Runs
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial

_SIMULATION = "a simulation of fp16"
_MOST_ROUNDS = 6
_MARGIN = 0.8  # of the tolerance, for layers that are chosen to just meet it
_USUAL_SHARE = 0.9  # of the multiply-adds in fp16; less is worth a warning
_NO_WINOGRAD = Finding(
    "winograd",
    "the model amplifies rounding, so its 3x3 convolutions do without Winograd's form",
    "warning",
    next="a larger `tolerance` allows that form, which is about twice as fast",
)


@dataclass(frozen=True)
class Choice:
    built: Built
    precision: Precision
    runs: Runs  # of the net at this precision
    predicted_error: float
    avoids_winograd: bool = False

    @property
    def has_fp16(self) -> bool:
        """False too if every layer that could store fp16 is kept in fp32."""
        able = {x.name for x in self.built.net if any(w.slot.is_tagged for w in x.weights)}
        return any(map(self.precision.stores_fp16, able)) if able else self.precision.fp16_weights

    def describe_in(self, report: Report, name_every_module: bool) -> None:
        """Once the targets have had their say. It takes a run to find layers' modules."""
        net, kept, share = self.built.net, self.precision.in_fp32, 1.0
        costly = (
            is_product(x) or kept[x.name].is_unusual or kept[x.name].is_measured
            for x in net
            if x.name in kept
        )
        if any(costly) or (kept and name_every_module):
            example = self.built.prepared.tests.trials[0]
            survey = self.runs.runner().survey(example.arrays)
            program = self.built.prepared.program
            net = net.with_origins(layer_origins(net.layers, survey, program, example.inputs))
            share = self.precision.fp16_share(net, shapes_in(survey))
        layers = [layer for layer in net if layer.name in kept]
        listed = [KeptLayer(x.name, x.kind, x.origin.place, kept[x.name].text) for x in layers]
        earlier = report.precision or PrecisionSummary(1, [], 0, "")  # of another graph
        error = max(earlier.predicted_error, self.predicted_error)
        report.precision = PrecisionSummary(
            min(earlier.fp16_share, share),
            earlier.in_fp32 + listed,
            error,
            _evidence(error, report),
        )
        report.findings += merge_repeats(
            Finding(
                "fp16", f"{x.name} is kept in fp32: {why.text}", "warning", x.origin, layer=x.name
            )
            for x in layers
            if (why := kept[x.name]).is_unusual
        )
        if self.avoids_winograd:
            report.findings.append(_NO_WINOGRAD)
        if share < _USUAL_SHARE and any(why.is_measured for why in kept.values()):
            message = f"fp16 changes the result too much, so {1 - share:.0%} of the work is in fp32"
            advice = "a larger `tolerance` accepts more in fp16, which is smaller and faster"
            report.findings.append(Finding("fp16", message, "warning", next=advice))


class _Attempts:
    """The net at one precision after another. Only the latest one's files exist."""

    def __init__(self, built: Built) -> None:
        self.built, self._drafts = built, Drafts(built.manifest(), built.folder)

    def runs(self, precision: Precision, meeting: Requirement | None = None) -> Runs:
        net = precision.applied_to(self.built.net)
        if meeting and meeting.backend.name == _SIMULATION:
            net = simulate_fp16(net)
        return Runs(self._drafts.write(net), self.built.timeout)


def choose_precision(built: Built, targets: Sequence[Target], spec: ExportSpec) -> Choice:
    """Where no precision would pass, it leaves the failure for the proof to report."""
    choice = _fewest_in_fp32(built, targets, spec)
    on_this_cpu = Requirement(Backend(), built.prepared.tests, spec.tolerance_for(spec.fp16))
    failing, error = _failing(choice.runs, on_this_cpu)
    if not failing or not any(map(may_use_winograd, built.net)):
        return choice
    spec.on_step("Trying convolutions without Winograd's form")
    direct = replace(built, net=without_winograd(built.net))
    runs = direct.written(choice.precision.applied_to(direct.net))
    failing, direct_error = _failing(runs, on_this_cpu)
    if failing and direct_error > error / 2:
        return choice
    return replace(choice, built=direct, runs=runs, avoids_winograd=True)


def _fewest_in_fp32(built: Built, targets: Sequence[Target], spec: ExportSpec) -> Choice:
    # A near-tie that goes the other way is no fault, but fp16 should not be what tips it.
    tests, attempts = built.prepared.tests, _Attempts(built)
    choice, is_met = _choice(attempts, replace(tests, floats_may_jump=False), targets, spec)
    return choice if is_met else _choice(attempts, tests, targets, spec)[0]


def _choice(
    attempts: _Attempts, tests: TestSet, targets: Sequence[Target], spec: ExportSpec
) -> tuple[Choice, bool]:
    built, prediction = attempts.built, _prediction(tests, spec)
    requirements = [r for target in targets for r in target.requirements(tests)]
    if spec.fp16:  # rounded weights alone can tip a choice between near-equal values
        requirements.append(replace(prediction, backend=Backend()))
    precision = Precision(spec.fp16, _always_in_fp32(built), forms_with_own_scales(built.net))
    for round_number in count(1):
        spec.on_step("Predicting the error in fp16")
        failing, error = _failing(attempts.runs(precision, prediction), prediction)
        unmet = prediction
        if not failing:
            runs = attempts.runs(precision)
            for unmet in requirements:
                spec.on_step(f"Running in {unmet.backend.name}")
                if failing := _failing(runs, unmet)[0]:
                    break
        if not failing:
            return Choice(built, precision, runs, error), True
        if round_number == _MOST_ROUNDS:
            break
        if not (better := _mended(attempts, precision, unmet, failing, spec.on_step)):
            break
        precision = better
    return Choice(built, precision, attempts.runs(precision), error), False


def stock_fp16_findings(built: Built, spec: ExportSpec) -> list[Finding]:
    """What would go wrong on a phone with pnnx's net as it is."""
    simulated = built.written(simulate_fp16(built.net))
    if not _failing(simulated, _prediction(built.prepared.tests, spec))[0]:
        return []
    message = "on a phone ncnn computes in fp16, which would spoil what pnnx makes of this trace"
    why = f"it is predicted by {_SIMULATION}, and a trace cannot keep layers in fp32"
    advice = (
        "use `patcher.export`; or, if your program turns off use_fp16_packed, use_fp16_storage "
        "and use_fp16_arithmetic, pass check_trace=False"
    )
    return [Finding("fp16", message, why=why, next=advice)]


def _prediction(tests: TestSet, spec: ExportSpec) -> Requirement:
    """A tighter tolerance is a question about the files on this CPU, and the proof answers it."""
    tolerance = max(spec.tolerance_for(True), FP16_TOLERANCE)
    return Requirement(Backend(_SIMULATION), tests, tolerance)


def _always_in_fp32(built: Built) -> dict[str, Reason]:
    manifest = built.manifest()
    blobs = {blob.name: blob.blob for blob in manifest.outputs}
    states = {x.blob: blobs[x.about] for x in manifest.inputs if x.role == STATE and x.about}
    floats = [x.blob for x in manifest.inputs if x.model_dtype.startswith("float") and not x.role]
    integers = [blob.blob for blob in manifest.inputs if not blob.model_dtype.startswith("float")]
    weights = {
        layer.name: Reason(f"a weight {problem}", is_unusual=True)
        for layer in built.net
        if (problem := weight_problem(layer))
    }
    exact = exact_layers(built.net, integers, states.values(), weights)
    return amplifying_layers(built.net, floats, states) | weights | exact


def _failing(runs: Runs, requirement: Requirement) -> tuple[Trial | None, float]:
    """The trial that fails by the most, if any does, and the worst error."""
    try:
        verdict = runs.verdict(requirement)
    except ExportError as error:  # a crash, which garbage in a lookup or a size can cause
        if error.findings[0].code != "ncnn-crashed":
            raise
        return requirement.tests.trials[0], float("inf")
    return verdict.hardest, verdict.worst


def _mended(
    attempts: _Attempts,
    precision: Precision,
    unmet: Requirement,
    trial: Trial,
    on_step: Callable[[str], None],
) -> Precision | None:
    """A precision at which this trial passes, if there is one."""
    net, name, numbers = attempts.built.net, unmet.backend.name, count(1)
    strict = Requirement(unmet.backend, unmet.tests.only([trial]), unmet.tolerance * _MARGIN)

    def passes(candidate: Precision) -> bool:
        on_step(f"Finding the layers that need fp32 in {name}, run {next(numbers)}")
        return not _failing(attempts.runs(candidate, unmet), strict)[0]

    for rounds_weights in (True, False) if precision.fp16_weights else (False,):
        text = f"in {name}, the error is too large without it"
        why = Reason(text, is_measured=True, rounds_weights=rounds_weights)
        full = attempts.runs(search.all_in_fp32(net, precision, why), unmet)
        enough = strict if rounds_weights else replace(strict, tolerance=unmet.tolerance)
        if not _failing(full, enough)[0]:
            exact = full.runner().survey(trial.arrays, net.writers)
            break
    else:
        return None
    wider = precision.keeping(search.out_of_range(net, exact))
    if wider != precision and passes(wider):
        return wider
    rounded = exact  # which blames no layer, should the run crash
    with suppress(ExportError):
        rounded = (
            attempts.runs(wider, unmet).runner(unmet.backend).survey(trial.arrays, net.writers)
        )
    return search.fewest_in_fp32(net, wider, exact, rounded, passes, why)


def _evidence(predicted: float, report: Report) -> str:
    ran = [f"{t.name}: {t.method}" for t in report.targets if t.method.startswith("run on")]
    prediction = f"The error in fp16 is predicted at {predicted:.2g}, by rounding on this CPU"
    return "; ".join([prediction, *ran]) if ran else f"{prediction}; nothing ran on a device"
