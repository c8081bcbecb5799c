"""Results whose size follows values: the padding must reach no real element."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx_text import File, integers, randn

import patcher
from patcher.onnx.model import OnnxModel

NUMBERS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "far": [2**62], "nil": np.float32(0)}
SELECT = "m = Greater(k, nil) c = NonZero(m) at = Transpose(c) p = GatherND(x, at) "
ON_ROWS = {
    "reductions": "a = ReduceMean<axes=[0]>(p) b = ReduceMax<axes=[0, 2], keepdims=0>(p) "
    "d = ReduceMin<axes=[1], keepdims=0>(p) e = ReduceProd(p) f = ReduceSum(p, zero)",
    "along": "a = Softmax<axis=0>(p) b = CumSum<reverse=1>(p, first) d = ArgMax<axis=1>(p)",
    "shapes": "a = Reshape(p, back) b = Reshape(a, pairs) d = Flatten(p) e = Unsqueeze(d, zero) "
    "f = Squeeze(e, zero) g = Transpose<perm=[1, 0, 2]>(p)",
    "sizes": "s = Shape(p) n = Gather(s, first) r = Range(first, n, unit) o = ConstantOfShape(s) "
    "a = Add(o, p) t = Mul(n, n) u = Size(p) v = Slice(s, zero, one) w = Slice(x, zero, v, zero)",
    "slices": "a = Slice(p, one, far, zero) b = Slice(p, zero, back, zero) "
    "d = Slice(p, zero, two, zero) e = Gather(p, back)",
    "joins": "a = Concat<axis=0>(p, x, p) b = Concat<axis=1>(p, p) d, e = Split<axis=1>(p)",
    "products": "f = Flatten(p) t = Transpose(f) a = MatMul(f, t) b = MatMul(t, f)",
    "convolutions": "t = Transpose<perm=[1, 2, 0]>(p) a = Conv<pads=[1, 1]>(t, kernel) "
    "b = ConvTranspose<strides=[2]>(a, kernel) d = Conv<strides=[2], pads=[1, 0]>(b, kernel)",
    "writes": "q = Exp(p) a = ScatterND(x, at, q) o = Mul(at, one) "
    'b = ScatterND<reduction="add">(x, o, q) d = GatherND(x, o)',
    "again": "h = Greater(p, nil) a = NonZero(h)",
}
MORE = {"first": 0, "unit": 1, "pairs": [-1, 2]}


def checked(file, *inputs):
    return patcher.check(OnnxModel(ir.from_proto(file.proto)), tuple(map(torch.tensor, inputs)))


def assert_right_when_padded(file, *inputs):
    """The check compares the padded graph with onnxruntime, on other inputs too."""
    assert not [str(finding) for finding in checked(file, *inputs) if finding.is_error]


@pytest.mark.parametrize("name", ON_ROWS)
def test_operators_after_a_selection(name):
    inputs = {"x": randn(9, 2, 3), "k": np.float32([-1, 1, -1, -1, 1, 1, -1, 1, -1])}
    file = File.computing(SELECT + ON_ROWS[name], inputs, kernel=randn(3, 3, 3), **NUMBERS, **MORE)
    assert_right_when_padded(file, *inputs.values())


def test_an_operator_that_would_mix_in_the_padding_runs_after_a_cut(cli):
    inputs = {"x": randn(9, 2), "k": randn(9)}
    file = File.computing(SELECT + "y = Tile(p, twice)", inputs, twice=[2, 1], **NUMBERS)
    file.convert(cli, [*inputs.values()])
    file.assert_matches_in_ncnn(randn(9, 2), np.float32([1, -1, 1, 1, -1, -1, 1, 1, 1]))
    assert "follows the values" in cli("convert", "net.onnx", "--max-count", "9", status=1).stdout


def test_a_long_selection():
    x = (randn(70, 90) > 2).astype(np.float32)
    file = File.computing("y = NonZero(x)", {"x": x})
    assert_right_when_padded(file, x)


def test_the_loader_cuts_a_selection_to_its_count(cli):
    text = f"(float[n, 2] x, float[n] k) => (float[?, 2] y) {{ {SELECT} y = Softmax<axis=0>(p) }}"
    file = File.of(text, nil=np.float32(0))
    file.convert(cli, (randn(6, 2), randn(6)), (randn(9, 2), randn(9)))
    for keys in (randn(23), np.ones(23, "f"), -np.ones(23, "f")):
        file.assert_matches_in_ncnn(randn(23, 2), keys)


@pytest.mark.sweep
def test_a_detectors_boxes_after_suppression(cli):
    def draw():
        corners = randn(1, 700, 2) * 9
        return np.concatenate([corners, corners + 3 + randn(1, 700, 2)], 2), randn(1, 3, 700)

    file = File.of(
        """(float[1, 700, 4] boxes, float[1, 3, 700] scores) => (int64[?, 3] kept, float[1, ?, 4] y)
        { kept = NonMaxSuppression(boxes, scores, most, overlap, least)
          places = Gather<axis=1>(kept, two) y = Gather<axis=1>(boxes, places) }""",
        most=[100], overlap=np.float32([0.3]), least=np.float32([1]), two=2,
    )  # fmt: skip
    file.convert(cli, draw())
    boxes, scores = draw()
    for shift in (0, 5, -9):
        file.assert_matches_in_ncnn(boxes, scores + shift)
    with pytest.raises(patcher.UsageError, match="best 512 boxes"):
        patcher.load("net")(np.tile(np.float32([0, 0, 1, 1]), (1, 700, 1)), scores + 9)


def test_a_voice_whose_length_follows_its_durations(cli):
    """As VITS does it: the frames are counted, given noise, and decoded."""
    file = File.of(
        """(float[n] durations, float[1] gain) => (float[1, 2, ?] y) {
        whole = Cast<to=7>(durations) total = ReduceSum<keepdims=0>(whole)
        frames = Range(first, total, unit) real = Cast<to=1>(frames) wave = Sin(real)
        x = Unsqueeze(wave, axes) noise = RandomNormalLike<scale=2.0>(x) loud = Mul(noise, gain)
        z = Add(x, loud) h = ConvTranspose<strides=[2]>(z, w, b) y = Conv<pads=[1, 1]>(h, k) }""",
        first=0, unit=1, axes=[0, 1], w=randn(1, 3, 4), b=randn(3), k=randn(2, 3, 3),
    )  # fmt: skip
    examples = [(integers(1, 4, n, dtype=np.float32), np.float32([0.5])) for n in (5, 8)]
    assert "2 times what the examples suggest" in file.convert(cli, *examples)
    durations, voice = integers(1, 4, 31, dtype=np.float32), patcher.load("net")
    file.assert_matches_in_ncnn(durations, np.float32([0]))
    first, second = (voice(durations, [1])["y"] for _ in range(2))
    assert first.shape == second.shape and np.abs(first - second).mean() > 1
    with pytest.raises(patcher.UsageError, match="what the examples suggest"):
        voice(durations + 9, [0])


def test_a_selection_from_one_element_keeps_its_axis():
    inputs = {"x": randn(1), "k": np.float32([1])}
    file = File.computing(SELECT + "y = Reshape(p, column)", inputs, column=[-1, 1], **NUMBERS)
    assert_right_when_padded(file, *inputs.values())
