"""Makes a net of each case, runs it on both kinds of CPU, and says how the results differ."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kernel_sweep.cases import Case
from patcher.bundle.files import Files
from patcher.devices.device import Device
from patcher.errors import ExportError
from patcher.net.kinds import depth_of
from patcher.net.layers import Layer
from patcher.net.layouts import slots_of
from patcher.net.net import Net
from patcher.net.requantizing import CONVOLUTIONS, join_int8_convolutions
from patcher.net.settings import Conv
from patcher.net.weights import Weight
from patcher.precision.quantize import forms
from patcher.precision.winograd import may_use_winograd
from patcher.runtime.manifest import Blob, Ports
from patcher.toolchain.files import scratch_folder

# Of the largest result. Rounding stays below these, and a value from a wrong place is far above.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.04}
_WINOGRAD_GAIN = 2.5  # that form magnifies rounding, which `precision/simulation.py` predicts
_BATCH = 100  # cases in one process, whose start takes far longer than a case does
_LEVELS = 32  # inputs are multiples of one over this, which fp16 and int8 both hold exactly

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


def _inputs_of(case: Case) -> list[np.ndarray]:
    random, dtype = _random(case), "int32" if case.kind == "Embed" else "float32"
    drawn = (random.uniform(*case.values, shape) for shape in case.shapes)
    return [(np.trunc(x * _LEVELS) / _LEVELS).astype(dtype) for x in drawn]


def _results_of(pairs: Sequence[tuple[Case, Net]], device: Device) -> list[Result]:
    """The nets run side by side as one. If that fails, each half runs by itself."""
    layers, inputs = [], {}
    for number, (case, net) in enumerate(pairs):
        for x in net:
            read, written = (tuple(f"{b}_{number}" for b in y) for y in (x.inputs, x.outputs))
            layers.append(replace(x, name=f"{x.name}_{number}", inputs=read, outputs=written))
        inputs |= {f"in{place}_{number}": x for place, x in enumerate(_inputs_of(case))}
    blobs = [Blob(n, n, [*x.shape], x.dtype.name, x.dtype.name, None) for n, x in inputs.items()]
    with scratch_folder() as folder:
        files = Files.of_net(Net(tuple(layers)), Ports("forward", "", "", blobs, []), folder)
        try:
            (found,) = device.blobs(files, [[*inputs.values()]])
        except ExportError as error:
            if not (half := len(pairs) // 2):
                return [f"{error.findings[0].message} {error.findings[0].log}"]
            return _results_of(pairs[:half], device) + _results_of(pairs[half:], device)
        results = [np.array(found[f"out0_{number}"]) for number in range(len(pairs))]
    return [x if x.size else "ncnn gives no result" for x in results]


def differences(
    cases: Sequence[Case],
    arm: Device,
    precisions: Sequence[str],
    change: Callable[[Net], Net] = lambda net: net,
) -> list[tuple[Case, str, str]]:
    """Each case that differs, with the precision and how. `change` is made to ARM's nets alone."""
    found = []
    for number, start in enumerate(range(0, len(cases), _BATCH)):
        pairs = [(case, net_of(case)) for case in cases[start : start + _BATCH]]
        threads = 1 + (number % 4 == 3)  # which changes how the work is cut into tiles
        wanted = _results_of(pairs, Device(arm.timeout, threads=threads))
        for precision in precisions:
            device = replace(arm, threads=threads, options=() if precision == "fp32" else None)
            got = _results_of([(case, change(net)) for case, net in pairs], device)
            for (case, net), *results in zip(pairs, wanted, got, strict=True):
                tolerance = TOLERANCES["fp16" if case.form else precision]
                gain = _WINOGRAD_GAIN if any(map(may_use_winograd, net)) and not case.form else 1
                if how := _difference(*results, tolerance * gain):
                    found.append((case, precision, how))
    return found


def _difference(wanted: Result, found: Result, tolerance: float) -> str:
    if isinstance(wanted, str):
        return f"on x86, {wanted}"
    if isinstance(found, str):
        return found
    if wanted.shape != found.shape:
        return f"it has {found.size} values, not {wanted.size}"
    with np.errstate(all="ignore"):
        error = np.abs(found - wanted).max() / max(np.abs(wanted).max(), 1)
    return "" if error <= tolerance else f"the error is {error:.2g}"
