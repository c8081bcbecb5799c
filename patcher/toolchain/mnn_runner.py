"""Converts an ONNX file and runs it in MNN, in a child process that is this module."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patcher.toolchain.process import run_module

_OPENCL, _BACKENDS_IN_USE = 3, 2


def run_mnn(
    onnx: Path,
    names: tuple[Sequence[str], Sequence[str]],
    trials: Sequence[Sequence[np.ndarray]],
    timeout: float,
) -> tuple[list[list[np.ndarray]], bool]:
    """The outputs, and whether OpenCL really ran: MNN falls back to the CPU without a word."""
    folder = onnx.parent
    for number, inputs in enumerate(trials):
        np.savez(folder / f"mnn_inputs{number}.npz", *inputs)
    run_module("mnn", __name__, [onnx.name, json.dumps(names), str(len(trials))], folder, timeout)
    results = [
        list(dict(np.load(folder / f"mnn_outputs{n}.npz")).values()) for n in range(len(trials))
    ]
    return results, json.loads((folder / "mnn_backend.json").read_text()) == _OPENCL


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
        array, dtype = (
            array.astype("f" if is_float else "i"),
            MNN.expr.float if is_float else MNN.expr.int,
        )
        return MNN.expr.const(array.ravel().tolist(), list(array.shape), MNN.expr.NCHW, dtype)

    for number in range(int(count)):
        results = net.forward([variable(x) for x in np.load(f"mnn_inputs{number}.npz").values()])
        plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
        np.savez(f"mnn_outputs{number}.npz", *(np.array(result.read()) for result in plain))


if __name__ == "__main__":
    _main(*sys.argv[1:])
