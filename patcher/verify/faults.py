"""Finds ncnn's known faults in files. They show on a phone, and no run on this CPU would tell."""

from patcher.bundle.files import Files
from patcher.devices.device import Device
from patcher.net.faults import faults_in
from patcher.net.net import Net
from patcher.net.survey import shapes_in
from patcher.report.findings import Finding
from patcher.verify.trials import Trial


def fault_findings(files: Files, here: Device, example: Trial) -> list[Finding]:
    net = Net(tuple(files.layers))
    needs_shapes = any(faults_in(net, {})) and not files.manifest.sizes
    shapes = shapes_in(here.survey(files, example.arrays)) if needs_shapes else {}
    advice = "`pnnx-patcher convert` and `patcher.export` write files that avoid it"
    return [
        Finding("ncnn-fault", f"{x.name}: ncnn {fault.effect}", next=advice, layer=x.name)
        for x, fault in faults_in(net, shapes)
    ]
