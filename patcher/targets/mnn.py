"""MNN's OpenCL back end, and MNN's own output where it is installed."""

import math
from importlib.util import find_spec

from patcher.devices.mnn import MnnRunner
from patcher.errors import install_advice
from patcher.report.findings import Finding
from patcher.report.summary import Report, TargetResult
from patcher.targets.opencl import Image, OpenCl, Shape, quarter
from patcher.targets.target import ModelForms


class Mnn(OpenCl):
    severity = "warning"
    consequence = "in image mode, MNN runs the operator on the CPU instead"
    remedy = "use buffer mode (MNN_GPU_MEMORY_BUFFER)"
    full_precision = "set the precision to High, since Normal also stores fp16"

    def tensor_image(self, shape: Shape) -> Image:
        n, c, h = (1, *shape, 1, 1)[:3] if len(shape) < 2 else (*shape, 1)[:3]
        return math.prod(shape[3:]) * quarter(c), n * h

    def kernel_image(self, outputs: int, inputs: int, height: int, width: int) -> Image:
        return inputs, height * width * quarter(outputs)

    def depthwise_image(self, channels: int, multiplier: int, height: int, width: int) -> Image:
        return height * width * multiplier, quarter(channels)

    def check_model(self, model: ModelForms) -> Report:
        report = super().check_model(model)
        if not find_spec("MNN"):
            advice = f"to compare its output, {install_advice('mnn')}"
            return report + Report(targets=[TargetResult("MNN", "not run", advice)])
        file, tests = model.onnx(), model.tests()
        inputs, outputs = (
            [str(value.name) for value in side]
            for side in (file.model.graph.inputs, file.model.graph.outputs)
        )
        runner = MnnRunner(file.paths[0], inputs, outputs, self.here.timeout)
        results = runner.run(file.fed(model.subject, tests))
        verdict = tests.verdict(results, self.tolerances.of(runner.ran_on_opencl))
        findings = [Finding("mismatch", f"in {runner.name}, {how}") for _, how in verdict.failures]
        method = f"run on {runner.name.removeprefix('MNN on ')}"
        result = TargetResult("MNN", method, f"error {verdict.worst:.2g}")
        return report + Report(findings, targets=[result])
