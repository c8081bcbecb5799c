"""Turns the evidence of a failure into findings that name the layer and the line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from patcher.bundle.files import Files
from patcher.devices.device import Device
from patcher.diagnose.divergence import Divergence, Step
from patcher.diagnose.layer_table import layer_origins
from patcher.diagnose.locating import Route, at_divergence, mismatches
from patcher.errors import ExportError
from patcher.report.findings import Finding
from patcher.report.summary import Report
from patcher.verify.distance import error_between
from patcher.verify.proof import Evidence
from patcher.verify.requirements import Matches, Steady, largest_change
from patcher.verify.trials import Trial

Tracer = Callable[[Evidence, Files], Report]

_STEADY_IN_PARTS = "no layer changes while every blob is kept, which points to reused memory"


def explained(route: Route, evidence: Evidence, files: Files) -> Report:
    """`files` hold one graph, which was made by this route."""
    asked = evidence.requirement
    verdict = evidence.verdict
    route = replace(route, ncnn=(files, Device(asked.device.timeout)))
    findings = verdict.report.findings
    if isinstance(asked, Steady) and any(finding.code == "unstable" for finding in findings):
        findings = _at_first_unsteady_layer(findings, asked, route)
    elif isinstance(asked, Matches) and verdict.failures and asked.device.target:
        findings = [_where_device_leaves_cpu(findings[0], asked, verdict.failures[0][0], route)]
    elif isinstance(asked, Matches) and verdict.failures and asked.is_raw:
        findings = mismatches(verdict, asked.tests, asked.tolerance, "ncnn", route)
    return replace(verdict.report, findings=findings)


@contextmanager
def crashes_located(route: Route, files: Files, here: Device, trial: Trial) -> Iterator[None]:
    """A device has named the layer that crashes, and this adds its line."""
    try:
        yield
    except ExportError as error:
        if (crash := error.findings[0]).code == "ncnn-crashed" and crash.layer:
            origins, _ = layer_origins(files, here, route.program, trial)
            error.findings[0] = replace(crash, origin=origins[crash.layer])
        raise


def _at_first_unsteady_layer(findings: list[Finding], asked: Steady, route: Route) -> list[Finding]:
    assert route.ncnn
    files = route.ncnn[0]
    runs = asked.device.blobs(files, [trial.arrays for trial in asked.cases()])[::2]
    for layer in files.layers:
        if any(largest_change([run[blob] for run in runs]) for blob in layer.outputs):
            origin = layer_origins(*route.ncnn, route.program, asked.cases()[0])[0][layer.name]
            why = f"{layer.name} ({layer.kind}) is the first layer that changes"
            return [replace(x, origin=origin, why=why, layer=layer.name) for x in findings]
    return [replace(finding, why=_STEADY_IN_PARTS) for finding in findings]


def _where_device_leaves_cpu(
    finding: Finding, asked: Matches, trial: Trial, route: Route
) -> Finding:
    assert route.ncnn
    files, here = route.ncnn
    exact, other = (device.blobs(files, [trial.arrays])[0] for device in (here, asked.device))
    errors = {blob: error_between(exact[blob], other[blob]) for blob in exact}
    rows = [
        (x, max(map(errors.__getitem__, x.inputs), default=0), max(errors[b] for b in x.outputs))
        for x in files.layers
        if x.kind != "Input"
    ]
    beyond = (row for row in rows if row[2] > asked.tolerance)
    layer, before, after = next(beyond, max(rows, key=lambda row: row[2] - row[1]))
    origin = layer_origins(files, here, route.program, trial)[0][layer.name]
    advice = f"`convert --target {asked.device.target}` keeps such layers in fp32, if that helps"
    finding = replace(finding, stage="ncnn", next=advice)
    return at_divergence(finding, Divergence(Step.of(layer), origin, before, after))
