"""Converts an ONNX file and runs it in MNN, in a child process that is this module."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patcher.devices.arrays import Arrays
from patcher.toolchain.process import run_module, this_python

_OPENCL, _BACKENDS_IN_USE = 3, 2


@dataclass
class MnnRunner:
    onnx: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    timeout: float
    ran_on_opencl: bool = False  # MNN falls back to the CPU without a word

    @property
    def name(self) -> str:
        backend = (
            "OpenCL" if self.ran_on_opencl else "the CPU, because this MNN has no OpenCL device"
        )
        return f"MNN on {backend}"

    def run(self, trials: Sequence[Arrays]) -> list[list[np.ndarray]]:
        folder = self.onnx.parent
        for number, inputs in enumerate(trials):
            np.savez(folder / f"mnn_inputs{number}.npz", *inputs)
        arguments = [self.onnx.name, json.dumps([self.inputs, self.outputs]), str(len(trials))]
        run_module("mnn", __name__, arguments, folder, self.timeout, this_python())
        self.ran_on_opencl = json.loads((folder / "mnn_backend.json").read_bytes()) == _OPENCL
        paths = (folder / f"mnn_outputs{number}.npz" for number in range(len(trials)))
        return [list(dict(np.load(path)).values()) for path in paths]


def _main(onnx: str, names: str, count: str) -> None:
    # Not MNN.tools or the mnnconvert command: one installs a package, and the other uploads a log.
    import _tools
    import MNN

    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", onnx, "--MNNModel", "model.mnn"])
    if not Path("model.mnn").exists():
        sys.exit("MNN's converter wrote no file")
    inputs, outputs = json.loads(names)
    settings = {"backend": _OPENCL, "precision": "normal"}
    interpreter = MNN.Interpreter("model.mnn")
    session = interpreter.createSession({**settings, "backend": "OPENCL"})
    backend = interpreter.getSessionInfo(session, _BACKENDS_IN_USE)
    Path("mnn_backend.json").write_text(json.dumps(backend))
    runtime = MNN.nn.create_runtime_manager((settings,))
    net = MNN.nn.load_module_from_file("model.mnn", inputs, outputs, runtime_manager=runtime)

    def variable(array: np.ndarray) -> Any:
        is_float = array.dtype.kind == "f"
        array = array.astype("f" if is_float else "i")
        dtype = MNN.expr.float if is_float else MNN.expr.int
        return MNN.expr.const(array.ravel().tolist(), list(array.shape), MNN.expr.NCHW, dtype)

    for number in range(int(count)):
        results = net.forward([variable(x) for x in np.load(f"mnn_inputs{number}.npz").values()])
        plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
        np.savez(f"mnn_outputs{number}.npz", *(np.array(result.read()) for result in plain))


if __name__ == "__main__":
    _main(*sys.argv[1:])
