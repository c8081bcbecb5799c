"""The stage that decides which layers stay in fp32."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from patcher.bundle.bundle import Graph
from patcher.bundle.files import Drafts, Files
from patcher.devices.device import Device
from patcher.errors import ExportError
from patcher.graph.ir import Program
from patcher.interface.preparing import Prepared
from patcher.net.kinds import Shapes
from patcher.net.limits import weight_problem
from patcher.net.long_kernels import folded, has_long_kernel
from patcher.net.net import Net
from patcher.net.precision import Precision, Reason
from patcher.net.survey import shapes_in
from patcher.precision import search
from patcher.precision.exact import amplifying_layers, exact_layers
from patcher.precision.quantize.own_scales import forms_with_own_scales
from patcher.precision.sensitivity import error_variances
from patcher.precision.simulation import simulate_fp16
from patcher.precision.winograd import may_use_winograd, without_winograd
from patcher.report.findings import Finding
from patcher.report.progress import step
from patcher.runtime.manifest import STATE, Ports
from patcher.sources.spec import FP16_TOLERANCE, Tolerances
from patcher.verify.proof import Workspace
from patcher.verify.requirements import Matches
from patcher.verify.test_set import TestSet
from patcher.verify.trials import Trial

SIMULATION = "a simulation of fp16"
_MOST_ROUNDS = 6
_MARGIN = 0.8  # of the tolerance, for layers that are chosen to just meet it
_NO_ROUNDING = 1  # an error from which on it is not only rounding
_GLUE = Reason("it is glue between the networks of a pipeline")
_NO_WINOGRAD = Finding(
    "winograd",
    "the model amplifies rounding, so its 3x3 convolutions do without Winograd's form",
    "warning",
    next="a larger `tolerance` allows that form, which is about twice as fast",
)


@dataclass(frozen=True)
class Choice:
    graph: Graph
    predicted_error: float
    findings: Sequence[Finding] = ()
    shapes: Shapes = field(default_factory=dict)  # of every blob, once a stage has needed them


class _Attempts:
    """The net at one precision after another. Only the latest one's files exist."""

    def __init__(self, net: Net, ports: Ports, program: Program, workspace: Workspace) -> None:
        self.net, self.program, self.workspace = net, program, workspace
        self._drafts = Drafts(ports, workspace.folder)
        self._passed: list[tuple[Precision, Matches, float]] = []  # each with its error

    def files(self, precision: Precision, meeting: Matches | None = None) -> Files:
        net = precision.applied_to(self.net)
        is_simulated = meeting and meeting.device.name == SIMULATION
        return self._drafts.write(simulate_fp16(net) if is_simulated else net)

    def failing(self, precision: Precision, requirement: Matches) -> tuple[Trial | None, float]:
        """What has met a tolerance meets any larger one, without another run."""
        for same, met, error in self._passed:
            is_alike = met.tests is requirement.tests and met.device == requirement.device
            if is_alike and met.tolerance <= requirement.tolerance and same == precision:
                return None, error
        files = self.files(precision, requirement)
        trial, error = failing_trial(files, requirement, self.workspace)
        self._passed += [] if trial else [(precision, requirement, error)]
        return trial, error


def choose_precision(
    net: Net,
    ports: Ports,
    prepared: Prepared,
    devices: Sequence[Device],
    tolerances: Tolerances,
    workspace: Workspace,
    is_for_gpu: bool,
    most_error: float | None = None,
) -> Choice:
    """Where no precision would pass, it leaves the failure for the proof to report."""
    attempts, tests = _Attempts(net, ports, prepared.program, workspace), prepared.tests
    always = _always_in_fp32(net, ports)
    least = Precision(tolerances.fp16, always, forms_with_own_scales(net), is_for_gpu)
    # A near-tie that goes the other way is no fault, but fp16 should not be what tips it.
    for each in replace(tests, floats_may_jump=False), tests:
        simulated = prediction(each, tolerances, workspace.here)
        simulated = replace(simulated, tolerance=most_error or simulated.tolerance)
        requirements = [Matches.on(device, each, tolerances) for device in devices]
        if tolerances.fp16:  # rounded weights alone can tip a choice between near-equal values
            requirements.append(replace(simulated, device=workspace.here))
        precision, error, files = _fewest_in_fp32(attempts, least, simulated, requirements)
        if files:
            break
    written = (files or attempts.files(precision)).manifest.graphs[0]
    return Choice(Graph(net, precision, written), error)


def as_glue(net: Net, ports: Ports, workspace: Workspace) -> Choice:
    """It is cheap, and it holds the sums that run through a whole loop."""
    precision = search.all_in_fp32(net, Precision(False), _GLUE)
    return Choice(Graph(net, precision, ports).written(workspace.folder), 0)


def _fewest_in_fp32(
    attempts: _Attempts, precision: Precision, simulated: Matches, requirements: Sequence[Matches]
) -> tuple[Precision, float, Files | None]:
    """With the predicted error, and with the files if they meet every requirement."""
    for round_number in count(1):
        step("Predicting the error in fp16")
        (failing, error), unmet = attempts.failing(precision, simulated), simulated
        if not failing:
            files = attempts.files(precision)
            for unmet in requirements:
                step(f"Running in {unmet.device.name}")
                if failing := failing_trial(files, unmet, attempts.workspace)[0]:
                    break
        if not failing:
            return precision, error, files
        if round_number == _MOST_ROUNDS or not (
            better := _mended(attempts, precision, unmet, failing, error)
        ):
            break
        precision = better
    return precision, error, None


def with_more_winograd(choice: Choice, wanted: Matches, workspace: Workspace) -> Choice:
    """Only for layers that stay in fp32. In fp16, the form would have five times the error."""
    graph, kept = choice.graph, choice.graph.precision.in_fp32
    exact = (x for x in graph.net if x.name in graph.precision.with_fp32_values)
    long = (x for x in exact if has_long_kernel(graph.net, x))
    if not (forms := {x.name: form for x in long if (form := folded(x, choice.shapes))}):
        return choice
    step("Trying long convolutions in Winograd's form")
    precision = graph.precision.keeping({x.name: kept[n] for n in forms for x in forms[n]})
    faster = Graph(graph.net.rewritten(lambda x: forms.get(x.name, [x])), precision, graph.ports)
    files = (faster := faster.written(workspace.folder)).alone(workspace.folder)
    if failing_trial(files, wanted, workspace)[0]:
        return choice
    shapes = shapes_in(workspace.here.survey(files, wanted.tests.trials[0].arrays))
    return replace(choice, graph=faster, shapes=shapes)


def without_winograd_if_better(choice: Choice, wanted: Matches, workspace: Workspace) -> Choice:
    graph, folder = choice.graph, workspace.folder
    if not any(map(may_use_winograd, graph.net)):
        return choice
    failing, error = failing_trial(graph.alone(folder), wanted, workspace)
    if not failing:
        return choice
    step("Trying convolutions without Winograd's form")
    direct = replace(graph, net=without_winograd(graph.net)).written(folder)
    failing, direct_error = failing_trial(direct.alone(folder), wanted, workspace)
    is_better = not failing or direct_error <= error / 2
    return replace(choice, graph=direct, findings=[_NO_WINOGRAD]) if is_better else choice


def prediction(tests: TestSet, tolerances: Tolerances, here: Device) -> Matches:
    """A tighter tolerance is a question about the files on this CPU, and the proof answers it."""
    return Matches(replace(here, name=SIMULATION), tests, max(tolerances.of(True), FP16_TOLERANCE))


def _always_in_fp32(net: Net, ports: Ports) -> dict[str, Reason]:
    blobs = {blob.name: blob.blob for blob in ports.outputs}
    states = {x.blob: blobs[x.about] for x in ports.inputs if x.role == STATE and x.about}
    floats = [x.blob for x in ports.inputs if x.model_dtype.startswith("float") and not x.role]
    integers = [blob.blob for blob in ports.inputs if not blob.model_dtype.startswith("float")]
    weights = {
        layer.name: Reason(f"a weight {problem}", is_unusual=True)
        for layer in net
        if (problem := weight_problem(layer))
    }
    exact = exact_layers(net, integers, states.values(), weights)
    return amplifying_layers(net, floats, states) | weights | exact


def failing_trial(
    files: Files, wanted: Matches, workspace: Workspace
) -> tuple[Trial | None, float]:
    """The trial that fails by the most, if any does, and the worst error."""
    try:
        verdict = workspace.evidence(files, wanted).verdict
    except ExportError as error:  # a crash, which garbage in a lookup or a size can cause
        if error.findings[0].code != "ncnn-crashed":
            raise
        return wanted.tests.trials[0], float("inf")
    return verdict.hardest, verdict.worst


def _mended(
    attempts: _Attempts, precision: Precision, unmet: Matches, trial: Trial, error: float
) -> Precision | None:
    """A precision at which this trial passes, if there is one. `error` is the simulation's."""
    net, name, numbers = attempts.net, unmet.device.name, count(1)
    strict = Matches(unmet.device, unmet.tests.only([trial]), unmet.tolerance * _MARGIN)

    def passes(candidate: Precision) -> bool:
        step(f"Finding the layers that need fp32 in {name}, run {next(numbers)}")
        return not attempts.failing(candidate, strict)[0]

    for rounds_weights in (True, False) if precision.fp16_weights else (False,):
        text = f"in {name}, the error is too large without it"
        why = Reason(text, is_measured=True, rounds_weights=rounds_weights)
        full = attempts.files(search.all_in_fp32(net, precision, why), unmet)
        enough = strict if rounds_weights else replace(strict, tolerance=unmet.tolerance)
        if not failing_trial(full, enough, attempts.workspace)[0]:
            exact = attempts.workspace.here.survey(full, trial.arrays, net.writers)
            break
    else:
        return None
    wider = precision.keeping(search.out_of_range(net, exact))
    if wider != precision and passes(wider):
        return wider
    if precision.is_for_gpu:  # only there, since ARM has no fast convolution of this kind
        text = f"in {name}, the error is too large unless it sums in fp32"
        summing = Reason(text, is_measured=True, rounds_weights=True, rounds_values=True)
        why = summing if passes(search.all_in_fp32(net, wider, summing)) else why
    if name == SIMULATION and unmet.tolerance < error < _NO_ROUNDING:
        step("Predicting the error of each layer")
        variances = error_variances(net, exact, attempts.program, trial.inputs)
        on_all = replace(strict, tests=unmet.tests)
        if found := search.by_prediction(
            net,
            wider,
            variances,
            shapes_in(exact),
            (unmet.tolerance / error) ** 2,
            passes,
            lambda candidate: not attempts.failing(candidate, on_all)[0],
            why,
        ):
            return found
    # No gradient explains a tipped choice, an overflow or a device's fault, so runs must find it.
    rounded = exact  # which blames no layer, should the run crash
    try:
        rounded = unmet.device.survey(attempts.files(wider, unmet), trial.arrays, net.writers)
    except ExportError as error:
        crashed = {
            x.name: Reason(f"in {name}, it crashes in fp16")
            for x in net
            if x.name == error.findings[0].layer
        }
        if crashed and passes(wider := wider.keeping(crashed)):
            return wider
    return search.fewest_in_fp32(net, wider, exact, rounded, passes, why)
