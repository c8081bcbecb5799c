"""The quantised forms of each kind of layer, from the cheapest to the most exact."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from patcher.net.faults import lacks_int8_form
from patcher.net.kinds import Binary, depth_of
from patcher.net.layers import BIAS_BY_COLUMN, Layer, as_written
from patcher.net.linear import is_linear_gemm, matrix_of
from patcher.net.net import Net
from patcher.net.precision import FP32_ON_THE_CPU, NO_WINOGRAD, Form, RowsInFile
from patcher.net.requantizing import CONVOLUTIONS, is_foldable, leveller
from patcher.net.settings import (
    FEATURE_MASK,
    OPERATION,
    OUTPUTS,
    QUANTIZED,
    Conv,
    Embed,
    Gemm,
    Padding,
    Shape,
)
from patcher.net.weights import Weight
from patcher.precision.quantize import rounding
from patcher.precision.quantize.activations import Activations

_LARGEST_WINOGRAD_SUM = 2**31 // 576  # its int8 form holds 576 times the sum, in an int32
_BLOCK_CODES = {32: 0, 64: 1, 128: 2}
_INT8_BLOCK, _INT4_BLOCK = 64, 32
_FEWEST_WEIGHTS = 64
_PADS = Conv.PAD_LEFT, Conv.PAD_TOP, Conv.PAD_RIGHT, Conv.PAD_BOTTOM
_WIDEST_FACTOR, _WORTH_A_LAYER = 16, 1.5
_FAINTEST_ROW = 1 / 32  # that is scaled up in full; its results must still fit fp16


def can_quantize(layer: Layer) -> bool:
    is_table = layer.kind == "Embed" and len(layer.weights) == 1
    is_convolution = layer.kind in CONVOLUTIONS and not lacks_int8_form(layer)
    is_known = is_table or is_linear_gemm(layer) or is_convolution
    return is_known and bool(layer.weights) and layer.weights[0].slot.count >= _FEWEST_WEIGHTS


def forms_of(net: Net, layer: Layer, seen: Activations | None, bits: int) -> list[Form]:
    """Only a convolution cannot do without calibration. ncnn finds the others' ranges."""
    if layer.kind == "Embed":
        return [_table(layer)]
    if layer.kind in CONVOLUTIONS:
        return (
            [_convolution(layer, net.writers[layer.inputs[0]], seen)] if seen and bits == 8 else []
        )
    unmasked = {number: x for number, x in layer.settings.items() if number != FEATURE_MASK}
    layer = replace(layer, settings=unmasked)  # integer sums are exact
    return [_by_row(layer, seen) if bits == 8 else _four_bits(layer, seen), _by_block(layer, seen)]


@dataclass(frozen=True)
class _Input:
    """A convolution has one range for all channels, so it reads `x * factors + offsets`."""

    factors: np.ndarray
    offsets: np.ndarray
    limit: float
    front: tuple[Layer, ...] = ()  # which computes that
    settings: Mapping[int, str] = field(default_factory=dict)  # of the convolution's padding


def has_own_padding(layer: Layer) -> bool:
    """Other than a fixed width of zeros."""
    return bool(float(layer.settings.get(Conv.PAD_VALUE, 0))) or layer.setting(Conv.PAD_LEFT) < 0


def _input_of(layer: Layer, writer: Layer, seen: Activations) -> _Input:
    factors, left = _evening_factors(layer, seen), layer.setting(Conv.PAD_LEFT)
    zeros, top = np.zeros_like(factors), layer.setting(Conv.PAD_TOP, left)
    is_even = seen.has_negatives and factors.max() < _WORTH_A_LAYER * factors.min()
    would_part_two = writer.kind in CONVOLUTIONS and not is_foldable(writer)
    if (pixels := seen.pixel_levels()) and not has_own_padding(layer):
        # Other levels than the pixels' own would draw bands on smooth pictures.
        (steps, middles), name = pixels, f"{layer.name}_padded"
        sides = top, layer.setting(Conv.PAD_BOTTOM, top), left, layer.setting(Conv.PAD_RIGHT, left)
        padding = Layer(
            "Padding", name, layer.inputs, (name,), dict(zip(Padding, map(str, sides), strict=True))
        )
        factors, offsets = 1 / steps / 127, -middles / steps / 127
        front: tuple[Layer, ...] = (
            padding,
            leveller(replace(layer, inputs=(name,)), factors, offsets),
        )
        return _Input(factors, offsets, 1, front, dict.fromkeys(_PADS, "0"))
    if is_even or would_part_two or has_own_padding(layer):
        return _Input(zeros + 1, zeros, seen.best_range(zeros + 1, 127))
    if seen.has_negatives:
        return _Input(
            factors, zeros, seen.best_range(factors, 127), (leveller(layer, factors, zeros),)
        )
    # Turned round a middle, the values use the levels on both sides of zero. Only shifted, they
    # would need a negative padding, which x86 gets wrong.
    middle = seen.best_range(factors, 254) / 2
    front = (leveller(layer, -factors, zeros + middle),)
    return _Input(-factors, zeros + middle, middle, front, {Conv.PAD_VALUE: "127.0"})


def _convolution(layer: Layer, writer: Layer, seen: Activations) -> Form:
    read = _input_of(layer, writer, seen)
    factors = read.factors
    outputs, groups = layer.setting(OUTPUTS), layer.setting(Conv.GROUPS, 1)
    rows = groups if layer.kind == "ConvolutionDepthWise" else outputs  # each has its own scale

    def by_weight(values: np.ndarray) -> np.ndarray:
        grouped = values.reshape(groups, -1).astype(np.float32)
        return grouped.repeat(depth_of(layer) // grouped.shape[1], 1).repeat(outputs // groups, 0)

    matrix, power = matrix_of(layer) / by_weight(factors), seen.squares / seen.count * factors**2
    scales = rounding.least_error_scales(*(x.reshape(rows, -1) for x in (matrix, by_weight(power))))
    by_row, products = scales.repeat(outputs // rows, 0), seen.products
    if products is not None:
        products = products * np.outer(*by_weight(factors)[[0, 0]])
    whole = rounding.fitted_levels(matrix, by_row, products)
    means = by_weight(seen.total / seen.count * factors)
    correction = (matrix * means - whole / by_row * (means + by_weight(read.offsets))).sum(1)
    (own,) = int8_convolution(layer, whole, scales, 127 / read.limit, correction).layers
    inputs = read.front[-1].outputs if read.front else own.inputs
    own = own.with_settings(read.settings, inputs=inputs)
    return Form("int8", (*read.front, own))


def _evening_factors(layer: Layer, seen: Activations) -> np.ndarray:
    """A depthwise layer loses nothing by them. Any other shares the unevenness with its weights."""
    largest, groups = seen.largest, layer.setting(Conv.GROUPS, 1)
    if not largest.any():
        return np.ones_like(largest)
    usual = np.median(largest[largest > 0])
    spread = np.maximum(largest, usual / _WIDEST_FACTOR) / usual
    # The results also come near 1, which fp16 holds whatever the inputs' scale.
    return 1 / usual / (spread if groups == largest.size else np.sqrt(spread))


def int8_convolution(
    layer: Layer,
    whole: np.ndarray,
    scales: np.ndarray,
    input_scale: float,
    correction: np.ndarray | float = 0,
) -> Form:
    floats = _bias(layer) + correction, scales, np.array([input_scale])
    weights = Weight.of(whole, True), *map(_floats, floats)
    settings: dict[int, int] = {
        Conv.HAS_BIAS: 1,
        Conv.INT8: 2 if layer.kind == "Convolution" else 1,
    }
    magnitudes = np.abs(whole.reshape(layer.setting(OUTPUTS), -1).astype(np.int32)).sum(1)
    if 127 * int(magnitudes.max()) > _LARGEST_WINOGRAD_SUM:
        settings[FEATURE_MASK] = NO_WINOGRAD
    return Form("int8", (layer.with_settings(settings, weights=weights),))


def _by_row(layer: Layer, seen: Activations | None) -> Form:
    """Gemm's fastest form has one scale, so a product afterwards gives each row its own."""
    matrix, factors = _smoothed(layer, seen, layer.setting(Gemm.K))
    ranges = np.abs(matrix).max(1)
    scale = rounding.scales_for(ranges.max())
    shares = np.maximum(ranges * scale / 127, _FAINTEST_ROW)
    whole = rounding.levels(matrix, scale / shares[:, None])
    bias = _corrected_bias(layer, seen, whole * (shares[:, None] / scale), factors) / shares
    weights = Weight.of(whole, True), _floats(bias, True), _floats(scale)
    source, product = f"{layer.name}_smoothed", f"{layer.name}_levels"
    before = [] if factors is None else _times(layer, layer.inputs[0], factors, source)
    gemm = layer.with_settings({Gemm.C_FORM: BIAS_BY_COLUMN, QUANTIZED: 2}, weights=weights)
    gemm = replace(gemm, inputs=(source,) if before else layer.inputs, outputs=(product,))
    after = _times(layer, product, shares, layer.outputs[0])
    columns = (before[0].name, 0) if before else None
    rows = RowsInFile((layer.name, 2), 0, (after[0].name, 0), columns)
    return Form("int8", (*before, gemm, *after), rows)


def _by_block(layer: Layer, seen: Activations | None) -> Form:
    matrix, factors = _smoothed(layer, seen, _INT8_BLOCK)
    whole, scales = rounding.in_blocks(matrix, _INT8_BLOCK)
    bias = _corrected_bias(
        layer, seen, whole / rounding.spread(scales, _INT8_BLOCK, whole), factors
    )
    gemm = _block_gemm(layer, 8, _INT8_BLOCK, whole, bias, scales, factors)
    rows = RowsInFile(
        (layer.name, 2), _INT8_BLOCK, None, None if factors is None else (layer.name, 3)
    )
    return Form("int8 in blocks", (gemm,), rows, slowness=0.4)


def _four_bits(layer: Layer, seen: Activations | None) -> Form:
    whole, scales = rounding.in_four_bits(
        matrix_of(layer), _INT4_BLOCK, seen.products if seen else None
    )
    rounded = whole / rounding.spread(scales, _INT4_BLOCK, whole)
    bias = _corrected_bias(layer, seen, rounded, None)
    gemm = _block_gemm(layer, 4, _INT4_BLOCK, rounding.two_to_a_byte(whole), bias, scales, None)
    return Form("int4", (gemm,))


def _table(layer: Layer) -> Form:
    """Embed has one scale, so a second table holds a factor for each row."""
    table = layer.weights[0].values.reshape(-1, layer.setting(OUTPUTS))
    name = layer.name
    origin = layer.origin
    scales = rounding.scales_for(np.abs(table).max(1, keepdims=True))
    ids, parts = (f"{name}_ids", f"{name}_ids2"), (f"{name}_levels", f"{name}_factors")
    whole = Weight.of(rounding.levels(table, scales), True), _floats(np.array(127.0))
    factors = layer.with_settings(
        {OUTPUTS: 1, Embed.WEIGHT_COUNT: len(table)}, weights=(_floats(127 / scales, True),)
    )
    layers = (
        Layer("Split", ids[0], layer.inputs, ids, {FEATURE_MASK: str(FP32_ON_THE_CPU)}, (), origin),
        replace(
            layer.with_settings({QUANTIZED: 2}, weights=whole), inputs=ids[:1], outputs=parts[:1]
        ),
        replace(factors, name=parts[1], inputs=ids[1:], outputs=parts[1:]),
        Layer(
            "BinaryOp",
            f"{name}_rows",
            parts,
            layer.outputs,
            {OPERATION: str(Binary.MUL)},
            (),
            origin,
        ),
    )
    return Form("int8", layers, RowsInFile((name, 1), 0, (parts[1], 0), None))


def _smoothed(
    layer: Layer, seen: Activations | None, block: int
) -> tuple[np.ndarray, np.ndarray | None]:
    matrix = matrix_of(layer)
    factors = rounding.smoothing(matrix, seen, block) if seen else None
    return matrix if factors is None else matrix / factors, factors


def _corrected_bias(
    layer: Layer, seen: Activations | None, rounded: np.ndarray, factors: np.ndarray | None
) -> np.ndarray:
    """It takes over what rounding the weights changes on average."""
    if not seen:
        return _bias(layer)
    mean = (seen.total / seen.count).astype(np.float32)
    return (
        _bias(layer)
        + matrix_of(layer) @ mean
        - rounded @ (mean if factors is None else mean * factors)
    )


def _block_gemm(
    layer: Layer,
    bits: int,
    block: int,
    whole: np.ndarray,
    bias: np.ndarray,
    scales: np.ndarray,
    factors: np.ndarray | None,
) -> Layer:
    term = 100 * bits + 10 * (factors is not None) + _BLOCK_CODES[block]
    rest = (scales,) if factors is None else (scales, factors)
    weights = Weight.of(whole), _floats(bias, True), *map(_floats, rest)
    return layer.with_settings({Gemm.C_FORM: BIAS_BY_COLUMN, QUANTIZED: term}, weights=weights)


def _times(layer: Layer, source: str, row: np.ndarray, result: str) -> list[Layer]:
    name = f"{layer.name}_{'in' if source in layer.inputs else 'out'}"
    shape = as_written({Shape.W: row.size, Shape.H: 1})
    constant = Layer(
        "MemoryData", f"{name}_factors", (), (f"{name}_factors",), shape, (_floats(row),)
    )
    inputs = source, constant.name
    return [
        constant,
        Layer("BinaryOp", name, inputs, (result,), {OPERATION: str(Binary.MUL)}, (), layer.origin),
    ]


def _bias(layer: Layer) -> np.ndarray:
    has_bias = len(layer.weights) > 1
    return layer.weights[1].values if has_bias else np.zeros(len(matrix_of(layer)), np.float32)


def _floats(values: np.ndarray, is_tagged: bool = False) -> Weight:
    return Weight.of(np.asarray(values, np.float32), is_tagged)
