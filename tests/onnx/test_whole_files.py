"""Control flow, state, quantised files and the number of layers, through pnnx and ncnn."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from onnx_text import File, assert_same, integers, layers, randn

import patcher
from patcher.net.layers import read_layers
from patcher.onnx.replay import prepare


def either(first, second):
    then, otherwise = f"t () => (a) {{ a = {first} }}", f"e () => (b) {{ b = {second} }}"
    return f"<then_branch = {then}, else_branch = {otherwise}>"


def test_a_flag_is_guarded_a_float_condition_is_computed_and_state_is_carried(cli):
    file = File.of(
        f"""(float[3] x, float[3] state, int64 rate) => (float[3] y, float[3] next) {{
        is_fast = Equal(rate, fast) h = If{either("MatMul(x, w)", "Exp(x)")}(is_fast)
        total = ReduceSum<keepdims=0>(x) is_up = Greater(total, nil)
        y = If{either("Add(h, state)", "Sub(h, state)")}(is_up) next = Mul(y, x) }}""",
        fast=16000, w=randn(3, 3), nil=np.float32(0),
    )  # fmt: skip
    printed = file.convert(cli, (randn(3), randn(3), 16000), words=["--state", "state=next"])
    assert "a condition stays true" in printed
    model, state = patcher.load("net"), np.zeros(3, "f")
    for sign in (1, -1, -1, 1):
        x = sign * np.abs(randn(3))
        y, state = file.expected(x, state, 16000)
        assert_same(model(x, 16000).values(), [y])
    with pytest.raises(patcher.UsageError, match="a condition stays true"):
        model(x, 8000)


def test_loops_and_a_branch_that_the_sizes_decide(cli):
    file = File.of(
        f"""(float[2, n] x) => (float[2, n] y, float[3, 2, n] all, float[2, n] sums) {{
        s = Shape(x) rows = Gather(s, first) is_pair = Equal(rows, two)
        h = If{either("Sin(x)", "Cos(x)")}(is_pair)
        y, all = Loop<body = l (int64 i, bool go, float[2, n] v) => (on, w, u) {{
            on = Identity(go) r = Cast<to=1>(i) w = Add(v, r) u = Mul(v, x) }}>(three, , h)
        row = Gather(x, first)
        end, sums = Scan<num_scan_inputs=1, scan_input_directions=[1], body = c (p, q) => (t, o) {{
            t = Add(p, q) o = Neg(t) }}>(row, h) }}""",
        first=0, two=2, three=3,
    )  # fmt: skip
    file.convert(cli, [randn(2, 5)], [randn(2, 8)])
    file.assert_matches_in_ncnn(randn(2, 13))
    assert json.loads(Path("net.patcher.json").read_text())["format"] == 3


def test_spelt_out_layers_are_put_back_together(cli):
    """PaddleOCR's hard-swish with gains, a batch norm, and an exporter's GELU and linear layer."""
    numbers = {"nil": 0, "three": 3, "six": 6, "gain": 0.7, "root": 2**0.5, "one": 1, "half": 0.5}
    x = randn(1, 3, 8, 8)
    file = File.computing(
        """a = Conv(x, k) b = Mul(gain, a) c = BatchNormalization(b, v, v, v, spread)
        d = Add(c, three) e = Clip(d, nil, six) f = Mul(c, e) g = Div(f, six)
        h = Mul(g, gain) i = Conv(h, k) j = Flatten(i) l = MatMul(j, w) m = Add(v, l)
        n = Div(m, root) o = Erf(n) p = Add(o, one) q = Mul(m, p) y = Mul(q, half)""",
        {"x": x},
        k=randn(3, 3, 3, 3), v=randn(3), spread=np.float32([1, 2, 3]), w=randn(48, 3),
        **{name: np.float32(number) for name, number in numbers.items()},
    )  # fmt: skip
    file.convert(cli, [x])
    file.assert_matches_in_ncnn(randn(1, 3, 8, 8))
    assert "BinaryOp" not in layers() and len(layers()) <= 7


def quantised(size):
    return File.of(
        f"""(float[1, 3, {size}, {size}] x) => (float[1, 4, ?, 5] y) {{
        a = QuantizeLinear(x, step, middle)
        b = QLinearConv(a, step, middle, k, each, zeros, step, nil)
        c = MaxPool<kernel_shape=[2, 2]>(b) d = DequantizeLinear(c, step, nil)
        e, scale, zero = DynamicQuantizeLinear(d) f = MatMulInteger(e, w, zero) g = Cast<to=1>(f)
        both = Mul(scale, step) y = Mul(g, both) }}""",
        step=np.float32(0.0311), middle=np.uint8(128), nil=np.uint8(0), zeros=np.int8([0] * 4),
        k=integers(-60, 60, 4, 3, 3, 3, dtype=np.int8), each=np.float32([0.011, 0.02, 0.013, 0.03]),
        w=integers(-60, 60, size - 3, 5, dtype=np.int8),
    )  # fmt: skip


def test_a_small_quantised_file_keeps_its_rounding(cli):
    file = quantised(5)
    assert "not rounded" not in file.convert(cli, [randn(1, 3, 5, 5)])
    file.assert_matches_in_ncnn(randn(1, 3, 5, 5))


def int8_layers():
    written = read_layers(Path("net.ncnn.param"))
    return [
        x.kind for x in written if x.setting(18 if x.kind == "Gemm" else 8) and "Pool" not in x.kind
    ]


def assert_near(file, x, got):
    (wanted,) = file.expected(x)
    assert np.abs(got - wanted).max() < 0.02 * np.abs(wanted).max()


def test_a_large_quantised_file_stays_in_int8(cli):
    file, x = quantised(64), randn(1, 3, 64, 64)
    assert "activations are not rounded" in file.convert(cli, [randn(1, 3, 64, 64)])
    assert_near(file, x, patcher.load("net")(x)["y"])
    assert int8_layers() == ["Convolution", "Gemm"]


@pytest.mark.parametrize("zero", [0, 60, 128, 200])
def test_each_zero_point_is_padded_as_zero(zero, cli):
    file = File.of(
        """(float[1, 8, 48, 48] x) => (float[1, 8, 48, 48] y) {
        a = QuantizeLinear(x, step, zero)
        b = QLinearConv<pads=[1, 1, 1, 1], group=8>(a, step, zero, each, gain, none, step, zero)
        c = DequantizeLinear(b, step, zero) w = DequantizeLinear(k, gain, none)
        y = Conv<pads=[1, 2, 1, 0]>(c, w) }""",
        step=np.float32(0.02), gain=np.float32(0.004), zero=np.uint8(zero), none=np.int8(0),
        each=integers(-127, 127, 8, 1, 3, 3, dtype=np.int8),
        k=integers(-127, 127, 8, 8, 3, 3, dtype=np.int8),
    )  # fmt: skip
    file.convert(cli, [randn(1, 8, 48, 48)])
    x = randn(1, 8, 48, 48)
    assert_near(file, x, patcher.load("net")(x)["y"])
    assert int8_layers() == ["ConvolutionDepthWise", "Convolution"]


def test_a_quantised_file_with_no_int8_layer_in_ncnn_is_written_in_float(cli):
    file = File.of(
        """(float[1, 4, 6000] x) => (float[1, 8, 5998] y) {
        a = QuantizeLinear(x, step, zero) b = DequantizeLinear(a, step, zero) y = Conv(b, k) }""",
        step=np.float32(0.03), zero=np.uint8(128), k=randn(8, 4, 3),
    )  # fmt: skip
    x = randn(1, 4, 6000)
    assert "the ncnn files are in float" in file.convert(cli, [x])
    assert_near(file, x, patcher.load("net")(x)["y"])


def test_a_refusal_by_a_later_stage_speaks_of_the_file(cli):
    x = randn(1, 9000)
    file = File.computing("h = Relu(x) [culprit] values, places = TopK(h, k)", {"x": x}, k=[9000])
    printed = file.convert(cli, [x], words=["--max-count=9"], status=1)  # which asks for one graph
    assert "the ONNX operator TopK cannot be converted" in printed
    assert "culprit" in printed and "cut the file at h" in printed


def test_an_input_that_is_a_setting_keeps_the_examples_value(cli):
    file = File.of("(float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    file.convert(cli, (randn(6), [2, 3]))
    file.assert_matches_in_ncnn(randn(6), [2, 3])
    with pytest.raises(patcher.UsageError, match=r"shape stays \[2, 3\]"):
        patcher.load("net")(randn(6), [3, 2])


def test_a_factor_of_one_in_300_keeps_sizes_exact(cli):
    file = File.of(
        """(float[1, 2, n] x) => (float[1, 2, m] y) {
            y = Resize <mode = "linear"> (x, , scales)
        }""",
        scales=np.array([1, 1, 1 / 300], np.float32),
    )
    file.convert(cli, [randn(1, 2, 9000)], [randn(1, 2, 1200)])
    for length in (600, 1499, 90_000):
        file.assert_matches_in_ncnn(np.arange(2 * length, dtype=np.float32).reshape(1, 2, -1))


def test_branches_that_an_optimiser_wove_together_are_taken_apart():
    nodes = """
        a1 = MatMul(x, w)  b1 = MatMul(x, v)  mask = Relu(x)
        a2 = MatMul(a1, w)  b2 = Mul(b1, mask)  a3 = MatMul(a2, w)  y = Add(b2, a3)"""
    file = File.computing(nodes, {"x": randn(2, 4)}, w=randn(4, 4), v=randn(4, 4))
    steps = prepare(ir.from_proto(file.proto).graph).steps
    assert [step.outputs[0].name for step in steps] == ["mask", "a1", "a2", "a3", "b1", "b2", "y"]


def test_the_spelt_out_angle_of_a_silent_spectrum_is_a_number():
    nodes = """
        z = STFT(x, hop, window)  re = Gather <axis = -1> (z, first)
        im = Gather <axis = -1> (z, second)
        slope = Div(im, re)  arc = Atan(slope)  up = Add(arc, pi)  down = Sub(arc, pi)
        is_up = Greater(im, zero)  is_left = Less(re, zero)
        turned = Where(is_up, up, down)  angle = Where(is_left, turned, arc)"""
    numbers = dict(hop=5, first=0, second=1, pi=np.float32(np.pi), zero=np.float32(0))
    x = randn(1, 100, 1)
    file = File.computing(nodes, {"x": x}, window=np.ones(20, np.float32), **numbers)
    (got,), (wanted,) = file.replayed(x), file.expected(x)
    np.testing.assert_allclose(np.exp(1j * got), np.exp(1j * wanted), atol=1e-3)
    assert np.isfinite(file.replayed(x * 0)[0]).all()
