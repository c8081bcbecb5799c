"""Puts files that exist already to the proof: our own, or those of any other route."""

from dataclasses import replace
from pathlib import Path

from patcher.bundle.files import Files, copy_of_manifest
from patcher.capture.dynamic import capture_all_sizes
from patcher.diagnose.layer_table import layer_origins
from patcher.diagnose.locating import Route, route_of_stock_trace
from patcher.errors import UsageError
from patcher.interface.foreign import foreign_ports, require_ncnn_layers, require_same_blobs
from patcher.interface.preparing import output_names, with_test_set
from patcher.net.layers import read_layers
from patcher.net.net import Net
from patcher.net.weights import has_fp16
from patcher.pipeline.check import check_model
from patcher.pipeline.frame import framed
from patcher.pipeline.part import lower_part
from patcher.pipeline.proving import on_request, proved, require_right_graph
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.runtime.manifest import STATE, Manifest
from patcher.sources.options import Options
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks, risk_findings
from patcher.targets.registry import Targets
from patcher.tasks.plan import Cases, Part
from patcher.tasks.registry import task_named
from patcher.verify.requirements import matching
from patcher.verify.test_set import TestSet
from patcher.verify.ties import with_stable_ties
from patcher.verify.trials import FreshTrials, example_trials


def verify_files(subject: Subject, param: Path, options: Options) -> Report:
    """Only the .param is parsed, so a layer whose weights `Net` cannot read does no harm."""
    read_layers(param)
    if not (weights := param.with_suffix(".bin")).is_file():
        raise UsageError(f"{param} needs {weights}, which is missing")
    options, asked = replace(options, fp16=has_fp16(weights)), Targets.of(options).each
    targets = Targets([target for target in asked if target.takes_ncnn_files])
    with targets.connected(), framed(subject, options) as (journal, workspace):
        here, folder = workspace.here, workspace.folder
        if own := copy_of_manifest(param, folder):
            plan, files = task_named(own.manifest.method_name)(subject, options, folder), own
            cases = plan.cases(lambda: _cases_with_roles(subject, own.manifest, options))
        else:
            files, cases = foreign_files(subject, param, options, folder)
        tests, route = cases.sets[0], cases.route
        if route:
            risks = half_risks(route.captured, route.subject.examples[0]) if targets.each else []
            journal.add(risk_findings(risks, "`convert` keeps its layer in fp32"))
            journal.add(require_right_graph(files, tests, route, options, targets, workspace))

        def nets() -> list[Net]:
            origins = layer_origins(files, here, route.program, tests.trials[0])[0] if route else {}
            params = (Path(graph.param) for graph in files.manifest.graphs)
            return [Net(tuple(read_layers(x))).with_origins(origins) for x in params]

        wanted = [
            *matching(cases.sets, [here, *targets.devices], options.tolerances),
            *on_request(tests, nets, options, targets),
        ]
        journal.add(
            cases.report
            + proved(files, wanted, workspace, cases.explain).report
            + targets.absences()
        )
    if others := tuple(target.name for target in asked if not target.takes_ncnn_files):
        checked = check_model(subject, replace(options, target=others))
        return journal.report + Report(checked.findings, targets=checked.targets)
    return journal.report


def foreign_files(
    subject: Subject, param: Path, options: Options, folder: Path
) -> tuple[Files, Cases]:
    require_ncnn_layers(param)
    step("Running the model")
    trials, captured = example_trials(subject), capture_all_sizes(subject, options.disable)
    program, names = captured.program, output_names(captured.results)
    trials += FreshTrials(subject, program, trials[0]).run()
    tests = TestSet(names, [with_stable_ties(program, trial) for trial in trials])
    ports = foreign_ports(subject, program, tests, param)
    route = replace(route_of_stock_trace(subject, program), fp16=options.fp16)
    return Files.of(Manifest([ports], ports.as_method), folder), Cases([tests], route)


def _cases_with_roles(subject: Subject, manifest: Manifest, options: Options) -> Cases:
    """Guards, state, noise and counts are blobs of the files, which the model is given too."""
    state = {
        x.name: x.about for x in manifest.inputs if x.role == STATE and x.name in subject.names
    }
    ready = with_test_set(lowered := lower_part(Part("", subject, state), options.capture))
    require_same_blobs(manifest.graphs[0], ready.subject.names, ready.tests.names)
    route = Route(ready.subject, ready.captured, ready.program, fp16=options.fp16)
    return replace(Cases.of(ready, route), report=lowered.report + ready.report)
