"""The readers against onnxruntime, in the forms that the standard's own cases leave out."""

from itertools import product

import numpy as np
import pytest
from onnx_text import File, assert_same, integers, randn

from patcher.errors import ExportError

MS = "com.microsoft"


def check(nodes, inputs, opset=17, **weights):
    file = File.computing(nodes, inputs, opset, **weights)
    assert_same(file.replayed(*inputs.values()), file.expected(*inputs.values()))


def floats(*numbers):
    return np.array(numbers, np.float32)


GRIDS = "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"
METHODS = (
    'mode="linear"', 'mode="linear", antialias=1', 'mode="cubic"',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1', 'nearest_mode="floor"',
    'nearest_mode="ceil"', 'nearest_mode="round_prefer_ceil"', 'mode="nearest"',
)  # fmt: skip


@pytest.mark.parametrize(("grid", "method"), list(product(GRIDS, METHODS)))
def test_resize(grid, method):
    node = f'y = Resize<{method}, coordinate_transformation_mode="{grid}">'
    x = {"x": randn(1, 2, 8, 11)}
    for factors in ((2, 3), (0.5, 2), (1.7, 0.61)):
        check(f"{node}(x, , scales)", x, 19, scales=floats(1, 1, *factors))
    check(f"{node}(x, , , sizes)", x, 19, sizes=[1, 2, 13, 4])


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms_of_resize(operator, opset, mode):
    node = f'y = {operator}<mode="{mode}">(x, scales)'
    check(node, {"x": randn(1, 2, 5, 6)}, opset, scales=floats(1, 1, 2, 1.5))


PADDINGS = 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"', "pads=[0,2,1,1]"


@pytest.mark.parametrize(("padding", "stride"), list(product(PADDINGS, [1, 2, 3])))
def test_windows(padding, stride):
    options, x = f"{padding}, strides=[{stride},2]", {"x": randn(2, 4, 9, 12)}
    check(f"y = Conv<{options}, group=2>(x, w, b)", x, w=randn(6, 2, 3, 4), b=randn(6))
    check(f"y = ConvTranspose<{options}>(x, w, b)", x, w=randn(4, 3, 3, 4), b=randn(3))
    for ceil_mode in (0, 1) if "pads" in padding else (0,):
        window = f"{options}, kernel_shape=[3,4], ceil_mode={ceil_mode}"
        check(f"y, where = MaxPool<{window}>(x)", x, 19)
        check(f"y = AveragePool<{window}>(x) z = LpPool<{window}>(x)", x, 19)


@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        ("LSTM", 4, ""), ("LSTM", 4, ", clip=0.7"), ("LSTM", 4, ", input_forget=1"),
        ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("RNN", 1, ""),
    ],
)  # fmt: skip
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [[5, 5], [2, 4]])
def test_recurrent_layers(operator, gates, options, direction, lengths):
    sides = 1 + (direction == "bidirectional")
    shapes = {"w": (3 * gates, 4), "r": (3 * gates, 3), "b": (6 * gates,)}
    check(
        f'y, h = {operator}<hidden_size=3, direction="{direction}"{options}>(x, w, r, b, n, h0)',
        {"x": randn(5, 2, 4), "h0": randn(sides, 2, 3)},
        n=np.int32(lengths),
        **{name: randn(sides, *shape) for name, shape in shapes.items()},
    )


OLD_FORMS = [
    (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)'),
    (7, "y = Slice<starts=[1, -3], ends=[9, -1], axes=[1, 3]>(x) z = Clip<min=-0.5>(x)"),
    (9, "y = Pad<pads=[0, 1, 2, 0, 0, 0, 1, 3], value=1.5>(x) v, i = TopK<k=2, axis=1>(x)"),
    (11, "y = Softmax<axis=2>(x) z = Hardmax(x) a, b = Split<axis=1, split=[1, 3]>(x)"),
    (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x) z = Unsqueeze<axes=[-1, 0]>(x)"),
    (7, "y = LRN<size=3, alpha=0.3>(x) z = Dropout<ratio=0.3>(x)"),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "nodes"), OLD_FORMS)
def test_attributes_that_later_became_inputs(opset, nodes):
    check(nodes, {"x": randn(2, 4, 5, 6)}, opset)


@pytest.mark.parametrize(
    "nodes",
    [
        f"a = {MS}.Gelu(x) e = {MS}.BiasGelu(x, v) c = {MS}.FastGelu(x, v) d = {MS}.QuickGelu(x)",
        f"y, , , added = {MS}.SkipLayerNormalization(x, x, v, u, v)",
        f"y = {MS}.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, v)",
        "y = SimplifiedLayerNormalization(x, v)",
        f"y = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, x) z = {MS}.FusedMatMul<alpha=2.0>(x, w)",
        f'f = Flatten<axis=2>(x) y = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>'
        "(f, w, b)",
        f'y = {MS}.FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[1, 1]>(x, k)',
        f"y = {MS}.Attention<num_heads=2>(x, w, b, lengths)",
        f"y, present = {MS}.Attention<num_heads=2, unidirectional=1, scale=0.2>(x, w, b, mask)",
        f"y = {MS}.MultiHeadAttention<num_heads=2>(x, x, x, b, mask)",
        f"y = {MS}.RotaryEmbedding<interleaved=1>(x, positions, cos, sin)",
        f"y, n = {MS}.EmbedLayerNormalization(mask, mask, table, table, table, v, u, mask)",
        f"y = {MS}.MatMulNBits<K=32, N=3, bits=4, block_size=16>(x, codes, scales)",
        f"y = {MS}.MatMulNBits<K=32, N=3, bits=4, block_size=16>(x, codes, scales, zeros)",
        f"y, pk, pv = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1, "
        "local_window_size=4>(x, new, new, past, past, last, total, cos, sin)",
    ],
    ids=lambda nodes: nodes.partition("= ")[2].removeprefix(f"{MS}.")[:24],
)
def test_onnxruntimes_fused_operators(nodes):
    check(
        nodes,
        {"x": randn(1, 5, 32)},
        u=randn(32), v=randn(32), w=randn(32, 96) / 6, b=randn(96), k=randn(4, 5, 3),
        lengths=np.int32([3]), mask=np.int32([[1, 1, 1, 0, 0]]), table=randn(7, 32),
        positions=integers(0, 9, 1, 5), cos=randn(9, 8), sin=randn(9, 8),
        codes=integers(0, 256, 3, 2, 8, dtype=np.uint8), scales=randn(6),
        zeros=integers(0, 256, 3, dtype=np.uint8),
        new=randn(1, 5, 16), past=randn(1, 1, 3, 16), last=np.int32([7]), total=np.int32(8),
    )  # fmt: skip


@pytest.mark.parametrize(
    "nodes",
    [
        f"y = {MS}.QLinearAdd(x, s, z, x, t, z, r, z) v = {MS}.QLinearMul(x, s, z, x, t, z, r, z)",
        f"y = {MS}.QLinearSigmoid(x, s, z, t, z) v = {MS}.QLinearGlobalAveragePool(x, s, z, t, z)",
        f"y = {MS}.QLinearConcat<axis=1>(r, z, x, s, z, x, t, z)",
        "y = QLinearConv<pads=[1, 0]>(x, s, z, k, each, zeros, r, z, b)",
        f"f = Flatten<axis=2>(x) y = {MS}.QGemm<alpha=0.5>(f, s, z, w, each, zeros, b, r, z)",
        f"f = Cast<to=1>(x) y = {MS}.DynamicQuantizeMatMul(f, w, each, zeros)",
    ],
)
def test_operators_on_integers(nodes):
    check(
        nodes,
        {"x": integers(0, 256, 1, 2, 5, dtype=np.uint8)},
        s=np.float32(0.0213), t=np.float32(0.0137), r=np.float32(0.0571), z=np.uint8(120),
        k=integers(-60, 60, 3, 2, 2, dtype=np.int8), w=integers(-60, 60, 5, 3, dtype=np.int8),
        each=floats(0.011, 0.023, 0.017), zeros=np.int8([0, 0, 0]), b=np.int32([900, -400, 70]),
    )  # fmt: skip


def test_softmax_on_integers_is_within_a_step_of_onnxruntimes_table():
    x, node = integers(0, 256, 2, 5, dtype=np.uint8), f"{MS}.QLinearSoftmax<axis=-1, opset=13>"
    grid = {"s": np.float32(0.02), "t": np.float32(1 / 256), "z": np.uint8(0)}
    file = File.computing(f"y = {node}(x, s, z, t, z)", {"x": x}, **grid)
    assert np.abs(file.replayed(x)[0].astype(int) - file.expected(x)[0]).max() <= 1


@pytest.mark.parametrize(("mode", "ratio"), list(product(["avg", "max"], [0, 2])))
def test_regions_of_several_images(mode, ratio):
    regions = floats([1, 2, 15, 9], [-6, 3, 8, 30], [4, 4, 4.5, 5])
    check(
        f'y = RoiAlign<mode="{mode}", sampling_ratio={ratio}, output_height=2, output_width=3, '
        "spatial_scale=0.5>(x, regions, images)",
        {"x": randn(2, 3, 7, 9), "regions": regions, "images": np.array([1, 0, 1])},
    )


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("BatchNormalization<training_mode=1>(x, v, v, v, v)", "attribute training_mode=1"),
        ("Relu<leak=0.5>(x)", "attribute leak=0.5"),
        (f"{MS}.RotaryEmbedding<scale=2.0>(x, v, v, v)", "attribute scale=2.0"),
        ('Pad<mode="mirror">(x, pads)', "mode is mirror"),
        ("MaxRoiPool<pooled_shape=[2, 2]>(x, v)", "docs/reference/operators.md"),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(node, reason):
    x = randn(2, 3)
    file = File.computing(f"[culprit] y = {node}", {"x": x}, v=randn(3), pads=[0, 1, 0, 1])
    with pytest.raises(ExportError) as caught:
        file.replayed(x)
    (finding,) = caught.value.findings
    assert finding.origin.module == "culprit" and reason in finding.why
    assert "cut the file at x" in finding.next
