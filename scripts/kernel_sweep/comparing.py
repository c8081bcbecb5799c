"""Makes a net of each case, runs it on both kinds of CPU, and says how the results differ."""

import io
import os
import pickle
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from kernel_sweep.cases import Case
from patcher.devices import emulator
from patcher.net.kinds import depth_of
from patcher.net.layers import Layer, as_text
from patcher.net.layouts import slots_of
from patcher.net.net import Net
from patcher.net.requantizing import CONVOLUTIONS, join_int8_convolutions
from patcher.net.settings import Conv
from patcher.net.weights import Weight
from patcher.precision.quantize import forms
from patcher.precision.winograd import may_use_winograd
from patcher.toolchain.process import Python, this_python

# Of the largest result. Rounding stays below these, and a value from a wrong place is far above.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.04}
_WINOGRAD_GAIN = 2.5  # that form magnifies rounding, which `precision/simulation.py` predicts
_LEVELS = 32  # inputs are multiples of one over this, which fp16 and int8 both hold exactly
_SECONDS_FOR_A_RUN = 1800

Result = np.ndarray | str  # a string says why there is none


def net_of(case: Case) -> Net:
    random, inputs = _random(case), tuple(f"in{n}" for n in range(len(case.shapes)))
    outputs = ("out0", "out1") if case.kind == "Slice" else ("out0",)
    settings = {number: str(value) for number, value in case.settings.items()}
    layer = Layer(case.kind, "layer", inputs, outputs, settings)
    spread = 1.5 / np.sqrt(depth_of(layer) or 8)
    weights = (
        Weight.of(random.uniform(-spread, spread, slot.count).astype("f"), slot.is_tagged)
        for slot in slots_of(layer)
    )
    layer = replace(layer, weights=tuple(weights))
    net = Net((*(Layer("Input", name, (), (name,)) for name in inputs), layer))
    if case.form:
        net = net.rewritten(lambda x: _quantized(net, x, case.form) if x is layer else [x])
    return join_int8_convolutions(net)


def _quantized(net: Net, layer: Layer, form: str) -> Sequence[Layer]:
    if layer.kind not in CONVOLUTIONS:
        every = forms.forms_of(net, layer, None, 4 if form == "int4" else 8)
        return next(each.layers for each in every if each.name == form)
    if form == "int8 with padding":
        layer = replace(layer, settings={**layer.settings, Conv.PAD_VALUE: "127.0"})
    if form != "int8 into int8":
        return _in_int8(layer)
    count = layer.setting(0)
    settings = {0: str(count), 1: "1", 6: str(count**2)}
    identity = Weight.of(np.eye(count, dtype="f"), True)
    reader = Layer("Convolution", "reader", ("between",), layer.outputs, settings, (identity,))
    return [*_in_int8(replace(layer, outputs=reader.inputs)), *_in_int8(reader)]


def _in_int8(layer: Layer) -> Sequence[Layer]:
    rows = layer.setting(7 if layer.kind == "ConvolutionDepthWise" else 0)
    matrix = layer.weights[0].values.reshape(rows, -1)
    scales = 63 / np.abs(matrix).max(1, keepdims=True)
    whole = (matrix * scales).round().astype(np.int8)
    return forms.int8_convolution(layer, whole, scales, _LEVELS).layers


def _random(case: Case) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(str(case).encode()))


def _job(case: Case, net: Net) -> tuple:
    random, weights, inputs = _random(case), io.BytesIO(), []
    for weight in (weight for layer in net for weight in layer.weights):
        weight.write(weights)
    for shape in case.shapes:
        values = np.trunc(random.uniform(*case.values, shape) * _LEVELS) / _LEVELS
        dtype = "i4" if case.kind == "Embed" else "f4"
        inputs.append((shape, dtype, values.astype(dtype).tobytes()))
    threads = random.choice((1, 1, 1, 2))  # which changes how the work is cut into tiles
    return as_text(net.layers), weights.getvalue() + bytes(4), inputs, int(threads)


def results_of(jobs: Sequence[tuple], python: Python, precision: str) -> list[Result]:
    """A crash is the result of the job that was running, and the rest go on in a new process."""
    results: list[Result] = []
    command = [*python.command, str(Path(__file__).with_name("child.py"))]
    environment = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE", **dict(python.environment)}
    with tempfile.TemporaryDirectory() as name:
        Path(name, "jobs.pickle").write_bytes(pickle.dumps(jobs, protocol=4))
        while len(results) < len(jobs):
            Path(name, "results").write_bytes(b"")
            done = subprocess.run(
                [*command, str(len(results)), precision],
                cwd=name,
                env=environment,
                capture_output=True,
                timeout=_SECONDS_FOR_A_RUN,
            )
            if done.returncode > 0:
                raise RuntimeError(done.stderr.decode())
            with Path(name, "results").open("rb") as file, suppress(EOFError):
                while found := pickle.load(file):
                    is_array = not isinstance(found, str)
                    results.append(
                        np.frombuffer(found[1], "f").reshape(found[0]) if is_array else found
                    )
            if done.returncode and len(results) < len(jobs):
                results.append(f"ncnn is ended by signal {-done.returncode}")
    return results


def differences(
    cases: Sequence[Case],
    arm: Python,
    precisions: Sequence[str],
    change: Callable[[Net], Net] = lambda net: net,
) -> list[tuple[Case, str, str]]:
    """Each case that differs, with the precision and how. `change` is made to ARM's nets alone."""
    nets = [*map(net_of, cases)]
    wanted = results_of([*map(_job, cases, nets)], this_python(), "fp32")
    jobs, found = [*map(_job, cases, map(change, nets))], []
    for precision in precisions:
        rows = zip(cases, nets, wanted, results_of(jobs, arm, precision), strict=True)
        for case, net, want, got in rows:
            tolerance = TOLERANCES["fp16" if case.form else precision]
            gain = _WINOGRAD_GAIN if any(map(may_use_winograd, net)) and not case.form else 1
            if how := _difference(want, got, tolerance * gain):
                found.append((case, precision, how))
    return found


def emulated(cpu: str) -> Python | None:
    python = emulator.emulated_python()
    return python and replace(
        python, command=tuple(cpu if word == emulator.CPU else word for word in python.command)
    )


def _difference(wanted: Result, found: Result, tolerance: float) -> str:
    if isinstance(wanted, str):
        return f"on x86, {wanted}"
    if isinstance(found, str):
        return found
    if wanted.shape != found.shape:
        return f"the shape is {found.shape}, not {wanted.shape}"
    with np.errstate(all="ignore"):
        error = np.abs(found - wanted).max() / max(np.abs(wanted).max(), 1)
    return "" if error <= tolerance else f"the error is {error:.2g}"
