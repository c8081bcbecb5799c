"""One part's way: capture -> lower -> pnnx -> net passes -> precision."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from patcher.bundle.destinations import ONNX, Destinations
from patcher.bundle.files import Files, new_folder
from patcher.diagnose.layer_table import layer_origins
from patcher.diagnose.locating import Route
from patcher.errors import ExportError, Journal
from patcher.graph.ir import type_of
from patcher.interface.describe import describe
from patcher.interface.empty_inputs import with_empty_inputs
from patcher.interface.input_limits import with_input_limits
from patcher.interface.preparing import (
    Lowered,
    Prepared,
    lower_recorded,
    record,
    with_test_set,
    without_guesses,
)
from patcher.interface.proved_sizes import proved_sizes
from patcher.interface.roles import with_initial_states
from patcher.interface.size_conditions import ValidSizes, hold_unvaried, valid_sizes
from patcher.net.batch_marks import without_batch_marks
from patcher.net.faults import avoid_faults, faults_in
from patcher.net.kinds import Shapes
from patcher.net.net import Net
from patcher.net.reshapes import keep_packing_in_reshapes
from patcher.net.shortcuts import without_landmarks
from patcher.net.signals import convolve_signals_as_rows
from patcher.net.survey import shapes_in
from patcher.pipeline.proving import require_right_graph
from patcher.precision.choosing import as_glue, choose_precision, without_winograd_if_better
from patcher.precision.quantize.goals import quantization_of
from patcher.precision.quantize.preparing import ready_to_quantize
from patcher.precision.summary import is_costly
from patcher.report.progress import step
from patcher.runtime.manifest import Ports
from patcher.sources.options import Options
from patcher.sources.spec import CaptureOptions
from patcher.targets.gpu_forms import with_gpu_forms
from patcher.targets.model_checks import check_and_write_onnx
from patcher.targets.registry import Targets
from patcher.tasks.plan import Converted, Part
from patcher.toolchain import pnnx_runner
from patcher.toolchain.converting import converting
from patcher.toolchain.emit import blob_inputs, trace_program
from patcher.toolchain.process import warm_up_ncnn
from patcher.toolchain.shown_sizes import shown_blobs
from patcher.verify.proof import Workspace
from patcher.verify.requirements import Matches
from patcher.verify.shortcuts import with_shortcuts
from patcher.verify.test_set import TestSet, Verdict


@dataclass(frozen=True)
class Built:
    """A part as pnnx's net. Its weights lie in `folder`, with all that pnnx wrote."""

    prepared: Prepared
    saved: Callable[[], Any]  # the trace
    route: Route
    net: Net
    landmarks: dict[str, str]
    valid: ValidSizes
    folder: Path

    def ports(self, valid: ValidSizes) -> Ports:
        ready, axes = self.prepared, pnnx_runner.batch_axes(self.folder)
        dtypes = [type_of(node).dtype for node in ready.program.inputs]
        return describe(ready.captured, ready.subject.names, ready.tests.names, dtypes, axes, valid)


def lower_part(
    part: Part, options: CaptureOptions, has_loader: bool = True, widen: bool = False
) -> Lowered:
    found = record(part.subject, options, has_loader, widen)
    if has_loader and found.reads_a_size:  # retry: an integer that cannot be frozen may be a count
        found = record(part.subject.counted(options.max_count), options, has_loader, False)
    lowered = lower_recorded(found, part.state, options, has_loader)
    return lowered if part.may_guess else without_guesses(lowered)


def through_pnnx(
    lowered: Lowered,
    side_files: Collection[str],
    workspace: Workspace,
    as_saved: Callable[[Any], Any] = lambda traced: traced,
) -> Built:
    """The model meets its fresh inputs while pnnx runs."""
    if not lowered.report.ok:
        with_test_set(lowered)  # which raises
    step("Tracing")
    subject, program, folder = lowered.subject, lowered.program, new_folder(workspace.folder)
    traced = cache(partial(trace_program, program, example := subject.examples[0]))
    saved = cache(lambda: as_saved(traced()))
    shown = shown_blobs(program, subject.examples[: 2 if subject.dynamic_axes else 1])
    hold_unvaried(program, shown, subject.examples)
    feed = partial(blob_inputs, program)
    route = Route(subject, lowered.captured, program, trace=lambda: (traced(), feed))
    running = converting(program, example, saved, shown, side_files, folder, workspace.here.timeout)
    with running as wait:
        prepared = with_test_set(lowered)
        valid = valid_sizes(prepared.captured, program, prepared.tests.inputs)
        step("Running pnnx")
        warm_up_ncnn()
        prepared.tests.work_out_scales()
        return Built(prepared, saved, route, *without_landmarks(wait()), valid, folder)


def convert_part(
    part: Part, options: Options, targets: Targets, wanted: Destinations, workspace: Workspace
) -> Converted:
    lowered = lower_part(part, options.capture, widen=part.takes_random_inputs)
    if len(lowered.examples) > len(part.subject.examples):
        try:
            return _converted(part, lowered, options, targets, wanted, workspace)
        except ExportError as error:
            if error.findings[0].code.endswith("timeout"):
                raise
        lowered = lower_part(part, options.capture)  # retry: without our extra example shapes
    return _converted(part, lowered, options, targets, wanted, workspace)


def _converted(
    part: Part,
    lowered: Lowered,
    options: Options,
    targets: Targets,
    wanted: Destinations,
    workspace: Workspace,
) -> Converted:
    here, folder, tolerances = workspace.here, workspace.folder, options.tolerances
    with Journal() as journal:
        journal.add(lowered.report)
        lowered = lowered if part.takes_random_inputs else replace(lowered, others=[])
        built = through_pnnx(lowered, wanted, workspace)
        ready, tests = built.prepared, built.prepared.tests
        route = replace(built.route, fp16=options.fp16)
        journal.add(ready.report)
        onnx, checks = check_and_write_onnx(
            ready, targets, tolerances.of(False), built.folder, wanted.get(ONNX)
        )
        journal.add(checks)

        ports = replace(built.ports(built.valid), name=part.name)
        if part.takes_random_inputs:
            ports = with_input_limits(ports, ready.captured, tests.inputs, options.fp16)
        is_quantized = bool(quantization_of(ready.subject, options.quantization))
        net = _optimised(built, ports, part.own_pass, is_quantized and not part.is_glue, workspace)

        if part.is_glue:
            choice = as_glue(net, ports, workspace)
        else:
            devices, for_gpu = targets.devices, targets.has_vulkan
            net = with_gpu_forms(net, ports, tests, workspace) if for_gpu else net
            choice = choose_precision(net, ports, ready, devices, tolerances, workspace, for_gpu)
        on_this_cpu = Matches.on(here, tests, tolerances)
        choice = without_winograd_if_better(choice, on_this_cpu, workspace)  # retry: it rounds more
        graph, files, shapes = choice.graph, choice.graph.alone(folder), choice.shapes
        journal.add(choice.findings)
        journal.add(require_right_graph(files, tests, route, options, targets, workspace))

    def verdict_with(ports: Ports, some: TestSet) -> Verdict:
        tried = files if ports is graph.ports else replace(graph, ports=ports).alone(folder)
        return workspace.evidence(tried, replace(on_this_cpu, tests=some)).verdict

    if wanted:
        valid = built.ports(proved_sizes(built.valid, ready, partial(verdict_with, graph.ports)))
        ports = replace(graph.ports, sizes=valid.sizes, conditions=valid.conditions)
        if part.takes_random_inputs:
            ports = with_empty_inputs(ports, graph.net, ready, verdict_with)
        graph = replace(graph, ports=ports)
    graph = replace(
        graph, ports=with_shortcuts(graph, built.landmarks, tests, workspace, verdict_with)
    )
    if (wanted and not part.is_glue) or is_quantized or options.profile or is_costly(graph):
        origins, shapes = layer_origins(
            files, here, ready.program, tests.trials[0], graph.net.layers
        )
        graph = replace(graph, net=graph.net.with_origins(origins))
    side_files = pnnx_runner.side_files(built.folder, wanted) | onnx
    choice = replace(choice, graph=graph, shapes=shapes)
    return Converted(choice, ready, route, side_files, journal.report)


def _optimised(
    built: Built,
    ports: Ports,
    own_pass: Callable[[Net], Net],
    is_quantized: bool,
    workspace: Workspace,
) -> Net:
    """The net passes."""
    example, here = built.prepared.tests.trials[0], workspace.here

    def surveyed(net: Net) -> Shapes:
        return shapes_in(here.survey(Files.of_net(net, ports, workspace.folder), example.arrays))

    net = keep_packing_in_reshapes(without_batch_marks(built.net), ports.inputs)
    net = convolve_signals_as_rows(net)
    if any(faults_in(net, {})):
        net = avoid_faults(net, {} if ports.sizes else surveyed(net))
    net = own_pass(with_initial_states(net, built.prepared.subject))
    return ready_to_quantize(net, surveyed(net)) if is_quantized else net
