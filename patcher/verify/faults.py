"""Finds ncnn's known faults in files. They show on a phone, and no run on this CPU would tell."""

from patcher.net.faults import faults_in
from patcher.net.kinds import Shapes
from patcher.net.net import Net
from patcher.net.survey import shapes_in
from patcher.report.findings import Finding
from patcher.runtime.manifest import Manifest
from patcher.toolchain.ncnn_runner import NcnnRunner
from patcher.verify.trials import Trial


def fixed_shapes(runner: NcnnRunner, example: Trial) -> Shapes:
    """Of every blob, unless the sizes are dynamic."""
    is_dynamic = Manifest.read(runner.files.manifest).sizes
    return {} if is_dynamic else shapes_in(runner.survey(example.arrays))


def fault_findings(runner: NcnnRunner, example: Trial) -> list[Finding]:
    net = Net(tuple(runner.files.layers))
    shapes = fixed_shapes(runner, example) if any(faults_in(net, {})) else {}
    advice = "`pnnx-patcher convert` and `patcher.export` write files that avoid it"
    return [
        Finding("ncnn-fault", f"{x.name}: ncnn {fault.effect}", next=advice, layer=x.name)
        for x, fault in faults_in(net, shapes)
    ]
