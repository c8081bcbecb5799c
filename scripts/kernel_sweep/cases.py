"""One layer at a time, over every setting by which ncnn picks a kernel or a loop inside one.

ncnn packs 1, 4 or 8 channels together, by what divides their number. Its kernels take 12, 8, 4, 2
and then 1 column at a time, and several rows at a time, so each remainder runs other code.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, product

Shape = tuple[int, ...]  # as numpy has it, outermost first

PACKINGS = 3, 4, 8
WIDTHS = *range(1, 17), 23, 30
SHAPES: list[Shape] = [
    *((width,) for width in (1, 3, 4, 7, 8, 12, 19, 24, 37)),
    *product(PACKINGS, (1, 2, 3, 4, 7, 8, 13, 22)),
    *((c, h, w) for c in PACKINGS for h, w in ((1, 1), (1, 7), (2, 3), (4, 4), (3, 13), (8, 10))),
    *((c, d, h, w) for c in PACKINGS for d, h, w in ((1, 1, 1), (2, 3, 5), (4, 2, 8))),
]
_ACTIVATIONS = [
    {}, {9: 1}, {9: 2, -23310: "1,0.1"}, {9: 3, -23310: "2,0.0,1.5"}, {9: 4}, {9: 5},
    {9: 6, -23310: "2,0.166667,0.5"},
]  # fmt: skip


@dataclass(frozen=True)
class Case:
    kind: str
    settings: Mapping[int, object]
    shapes: list[Shape]
    values: tuple[float, float] = (-2, 2)  # of the inputs
    form: str = field(default="")  # of a quantised layer

    def __str__(self) -> str:
        settings = " ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.kind} {self.form} {settings} on {self.shapes}".replace("  ", " ")


def _array(number: int, *values: object) -> dict[int, str]:
    return {-23300 - number: ",".join(map(str, (len(values), *values)))}


def _windows() -> Iterator[tuple[int, int, int]]:
    """Kernel, stride and dilation."""
    yield from product((1, 2, 3, 4, 5, 7), (1, 2), (1,))
    yield from ((3, 1, 2), (3, 2, 2), (3, 3, 1), (4, 4, 1))


def _convolutions(kind: str, rank: int, channels: list[tuple[int, int, int]]) -> Iterator[Case]:
    """`channels` has the inputs, the outputs and the groups."""
    widths = WIDTHS if rank < 3 else (1, 2, 5)
    heights, extras = cycle((1, 2, 3, 4, 5) if rank < 3 else (1, 2)), cycle(_ACTIVATIONS)
    windows = [x for x in _windows() if rank < 3 or x[0] <= 3]
    for (inputs, outputs, groups), window, width in product(channels, windows, widths):
        kernel, stride, dilation = window
        reach = dilation * (kernel - 1) + 1
        sizes = [*(next(heights) for _ in range(rank - 1)), width]
        if kind.startswith("Convolution"):  # so far these are the sizes of the result
            sizes = [(size - 1) * stride + reach % 2 + (reach + 1) % 2 * 2 for size in sizes]
        count = outputs * inputs // groups * kernel**rank
        settings = {0: outputs, 1: kernel, 2: dilation, 3: stride, 4: (reach - 1) // 2, 5: 1}
        settings |= {6: count, **({7: groups} if "DepthWise" in kind else {}), **next(extras)}
        yield Case(kind, settings, [(inputs, *sizes)])


def convolutions() -> Iterator[Case]:
    dense = [(*pair, 1) for pair in product(PACKINGS, PACKINGS)] + [(1, 8, 1), (16, 24, 1)]
    grouped = [(3, 3, 3), (4, 4, 4), (16, 16, 16), (8, 16, 8), (8, 8, 2), (16, 16, 2), (6, 4, 2)]
    for name, (rank, suffix) in product(
        ("Convolution", "Deconvolution"), ((1, "1D"), (2, ""), (3, "3D"))
    ):
        has_arm_kernels = rank == 2 or (rank, name) == (1, "Convolution")
        yield from _convolutions(name + suffix, rank, dense if has_arm_kernels else dense[::5])
        some = grouped if rank == 2 else grouped[::3]
        yield from _convolutions(f"{name}DepthWise{suffix}", rank, some)
    # Wide layers take Winograd's forms and the matrix product, which work in tiles.
    for (inputs, outputs), kernel, side in product(
        ((16, 16), (32, 12), (12, 35), (19, 32), (64, 64)), (1, 3), (2, 5, 7, 12, 14, 19, 28)
    ):
        count = inputs * outputs * kernel**2
        settings = {0: outputs, 1: kernel, 4: kernel // 2, 5: 1, 6: count}
        yield Case("Convolution", settings, [(inputs, side, side + 1)])
    for kind, channels in product(("Convolution", "Deconvolution"), PACKINGS):
        dynamic = {0: channels, 1: 3, 6: 9 * channels**2, 19 if kind == "Convolution" else 28: 1}
        yield Case(kind, dynamic, [(channels, 5, 6), (channels, channels, 3, 3)])


def rows() -> Iterator[Case]:
    """1-D convolutions, in the 2-D form that `net/signals.py` gives them."""
    dense = [(1, 24, 1), (3, 17, 1), (4, 20, 1), (8, 24, 1), (32, 1, 1), (32, 40, 1)]
    grouped = [(3, 3, 3), (4, 4, 4), (16, 16, 16), (8, 16, 8), (16, 16, 2)]
    for name, (grouping, channels) in product(
        ("Convolution", "Deconvolution"), (("", dense), ("DepthWise", grouped))
    ):
        for case in _convolutions(name + grouping, 1, channels):
            ((inputs, width),) = case.shapes
            yield Case(
                case.kind, case.settings | {11: 1, 12: 1, 13: 1, 14: 0}, [(inputs, 1, width)]
            )


def products() -> Iterator[Case]:
    sizes, extras = (1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 27), cycle(_ACTIVATIONS)
    large = [(70, 130, 200), (130, 70, 520), (1, 200, 520)]
    for m, n, k in [*product(sizes, sizes, (1, 2, 3, 4, 7, 8, 19, 32)), *large]:
        shape = (m, k) if m > 1 else (k,)
        for mask in {}, {31: 1}:  # the second sums in fp32
            yield Case("InnerProduct", {0: n, 1: 1, 2: n * k, **next(extras), **mask}, [shape])
            yield Case("Gemm", {3: 1, 5: 1, 6: 1, 8: n, 9: k, 10: 4, **mask}, [(m, k)])
        yield Case("Gemm", {4: 1, 6: 1, 7: m, 9: k, 10: -1}, [(k, n)])
        yield Case("MatMul", {}, [(m, k), (k, n)])
        yield Case("MatMul", {0: 1}, [(2, m, k), (2, n, k)])
    for c, d, k in product(PACKINGS, (1, 2), (3, 8)):
        yield Case("MatMul", {}, [(c, d, 5, k), (c, 1, k, 6)])
        yield Case("MatMul", {}, [(c, 5, k), (k, 6)])
        yield Case("Gemm", {5: 1, 6: 1, 8: 6, 9: k, 10: -1}, [(c, k)])
        yield Case("Gemm", {3: 1, 5: 1, 6: 1, 8: 6, 9: k, 10: 4, 11: 1}, [(c, 1, k)])
        yield Case("InnerProduct", {0: c, 1: 1, 2: c * c * d * k}, [(c, d, k)])
        yield Case("Embed", {0: k, 1: 40, 3: 40 * k}, [(c,)], (0, 39))


def quantized() -> Iterator[Case]:
    """In the forms that quantising gives them."""
    forms = cycle(("int8", "int8 into int8", "int8 with padding"))
    for case in convolutions():
        if case.kind in ("Convolution", "ConvolutionDepthWise") and len(case.shapes) == 1:
            yield replace(case, form=next(forms))
    for case in products():
        if case.kind == "Gemm" and case.settings.get(3) and 11 not in case.settings:
            yield from (replace(case, form=form) for form in ("int8", "int8 in blocks", "int4"))
        if case.kind == "Embed":
            yield replace(case, form="int8")


def attention() -> Iterator[Case]:
    lengths = 1, 2, 3, 4, 7, 8, 13, 24
    for queries, keys, width in product(lengths, lengths, (3, 4, 8, 20)):
        for heads, shared in (1, 1), (4, 2), (8, 8):
            shapes = [(heads, queries, width), (shared, keys, width), (shared, keys, width)]
            yield Case("SDPA", {6: 0.3}, shapes)
            yield Case("SDPA", {5: 1, 6: 0.3}, [*shapes, (queries, keys)])
            yield Case("SDPA", {5: 1, 6: 0.3}, [*shapes, (heads, queries, keys)])
        shapes = [(queries, 2 * width), *[(keys, 2 * width)] * 2]
        settings = {0: 2 * width, 1: 2, 2: 4 * width**2}
        yield Case("MultiHeadAttention", settings, shapes)
        yield Case("MultiHeadAttention", {**settings, 5: 1}, [*shapes, (queries, keys)])
    for heads, length, half, interleaved in product(PACKINGS, (1, 5, 8), WIDTHS, (0, 1)):
        shapes = [(heads, length, 2 * half), *[(length, half)] * 2]
        yield Case("RotaryEmbed", {0: interleaved}, shapes)


def recurrences() -> Iterator[Case]:
    sizes = 1, 2, 3, 4, 7, 8, 13
    for (kind, gates), hidden, width, direction in product(
        (("RNN", 1), ("GRU", 3), ("LSTM", 4)), sizes, sizes, (0, 1, 2)
    ):
        passes = 2 if direction == 2 else 1
        settings = {0: hidden, 1: gates * hidden * width * passes, 2: direction}
        yield Case(kind, settings, [(4 + direction, width)])
        states = [(passes, hidden)] * (2 if kind == "LSTM" else 1)
        yield Case(kind, settings, [(8, width), *states])


def poolings() -> Iterator[Case]:
    heights = cycle((1, 2, 3, 4, 5))
    windows = (2, 1, 0), (2, 2, 0), (3, 1, 1), (3, 2, 1), (3, 2, 0), (5, 1, 2), (4, 4, 0)
    for (rank, kind), average, channels, width in product(
        ((1, "Pooling1D"), (2, "Pooling"), (3, "Pooling3D")), (0, 1), PACKINGS, WIDTHS
    ):
        others = [next(heights) for _ in range(rank - 1)]
        yield Case(kind, {0: average, 4: 1}, [(channels, *others, width)])
        yield Case(kind, {0: average, 7: 1, 8: 2}, [(channels, *others, width)])
        for (kernel, stride, pad), mode in product(windows if rank < 3 else windows[:3], (0, 1)):
            sizes = [(size - 1) * stride + kernel - 2 * pad + 1 - mode for size in (*others, width)]
            settings = {0: average, 1: kernel, 2: stride, 3: pad, 5: mode, 6: mode * width % 2}
            yield Case(kind, settings, [(channels, *sizes)])


def resampling() -> Iterator[Case]:
    for mode, channels, width in product((1, 2, 3), PACKINGS, WIDTHS):
        shape = channels, 5, 6
        for aligned in (0, 1) if mode > 1 and width > 1 else (0,):
            yield Case("Interp", {0: mode, 3: 2 + width % 7, 4: width, 6: aligned}, [shape])
            yield Case("Interp", {0: mode, 3: 1, 4: width, 6: aligned}, [(channels, 6)])
        yield Case("Interp", {0: mode, 1: 2.0, 2: 2.0}, [(channels, 4, 3 + width)])
        for padding in 1, 2, 3:
            settings = {0: mode, 1: padding, 2: width % 2, 3: 1}
            yield Case("GridSample", settings, [shape, (2, 1 + width % 3, width)], (-0.99, 0.99))
    for channels, factor, width in product((1, 2, *PACKINGS), (2, 3, 4), (1, 3, 4, 9)):
        yield Case("PixelShuffle", {0: factor}, [(channels * factor**2, 2, width)])
        yield Case("Reorg", {0: factor}, [(channels, 2 * factor, width * factor)])
        yield Case("Unfold", {1: factor, 4: 1}, [(channels, 4, width + 2)])
        folded = {1: factor, 20: width + factor - 1, 21: factor + 1}
        yield Case("Fold", folded, [(channels * factor**2, 2 * width)])
    for groups, each, width in product((2, 3, 4, 8), (1, 2, 3, 4, 6, 8, 12, 58), (1, 3, 8)):
        for reverse in 0, 1:
            yield Case("ShuffleChannel", {0: groups, 1: reverse}, [(groups * each, 2, width)])


def elementwise() -> Iterator[Case]:
    activations = {
        "AbsVal": {}, "CELU": {0: 0.7}, "Clip": {0: -0.5, 1: 1.0}, "ELU": {0: 0.7}, "Erf": {},
        "HardSigmoid": {0: 0.2, 1: 0.5}, "HardSwish": {0: 0.2, 1: 0.5}, "Mish": {}, "SELU": {},
        "Sigmoid": {}, "Softplus": {}, "Swish": {}, "TanH": {}, "Noop": {}, "Split": {},
        "Flatten": {}, "Dropout": {0: 0.5},
    }  # fmt: skip
    positive, within_one = (0.25, 4), (-0.9, 0.9)
    domains = dict.fromkeys((5, 6, 8, 15, 17, 27), positive) | {25: (1.1, 4)}
    domains |= dict.fromkeys((11, 12, 13, 26), within_one)
    for shape in SHAPES:
        yield from (Case(kind, settings, [shape]) for kind, settings in activations.items())
        yield from (Case("ReLU", {0: slope}, [shape]) for slope in (0.0, 0.1))
        yield from (Case("GELU", {0: fast}, [shape]) for fast in (0, 1))
        yield from (Case("PReLU", {0: count}, [shape]) for count in {1, shape[0]})
        yield from (Case("UnaryOp", {0: n}, [shape], domains.get(n, (-2, 2))) for n in range(28))
        yield Case("Eltwise", {0: 1, **_array(1, 0.5, -2.0)}, [shape, shape])
        # Each axis of the second operand is whole or has one element, or it has fewer axes.
        others = {*product(*((size, 1) for size in shape)), shape[:1], shape[:2]}
        for operation in 0, 1, 2, 3, 4, 5, 7, 8, 10:
            values = positive if operation in (3, 8, 10) else (-2, 2)
            yield Case("BinaryOp", {0: operation, 1: 1, 2: 0.75}, [shape], values)
            for other in sorted(others) if operation in (1, 3, 4) else [shape]:
                for pair in {(shape, other), (other, shape)}:
                    yield Case("BinaryOp", {0: operation}, list(pair), values)


def norms() -> Iterator[Case]:
    for shape in [*SHAPES, (16, 9, 11), (24, 5), (5, 384)]:
        channels, width = shape[0], shape[-1]
        yield Case("BatchNorm", {0: channels, 1: 4.0}, [shape])
        yield Case("Scale", {0: channels, 1: 1}, [shape])
        for kind, affine in product(("LayerNorm", "RMSNorm"), (0, 1)) if width > 2 else ():
            yield Case(kind, {0: width, 1: 1e-5, 2: affine}, [shape])
        for groups in (
            n for n in (1, 2, channels) if not channels % n and math.prod(shape) > 2 * n
        ):
            yield Case("GroupNorm", {0: groups, 1: channels, 2: 1e-5}, [shape])
        if len(shape) == 3 and math.prod(shape[1:]) > 2:
            yield Case("InstanceNorm", {0: channels, 1: 1e-5}, [shape])
            yield Case("Normalize", {1: 1, 2: 1e-6, 3: 1, 9: 1}, [shape])


def along_axes() -> Iterator[Case]:
    for shape in SHAPES:
        rank = len(shape)
        yield from (Case("Permute", {0: n}, [shape]) for n in range(math.factorial(rank)))
        yield Case("Squeeze", _array(3, 0), [(1, *shape[:3])])
        yield Case("ExpandDims", _array(3, 0), [shape[:3]])
        for other in (x for x in SHAPES if math.prod(x) == math.prod(shape)):
            numbers = {1: (0,), 2: (0, 1), 3: (0, 1, 2), 4: (0, 1, 11, 2)}[len(other)]
            yield Case("Reshape", dict(zip(numbers, reversed(other), strict=True)), [shape])
        yield Case("Reshape", {0: -1, 1: shape[-1]}, [shape])
        for axis, size in enumerate(shape):
            yield Case("Softmax", {0: axis, 1: 1}, [shape])
            yield Case("CumulativeSum", {0: axis}, [shape])
            yield Case("Flip", _array(0, axis), [shape])
            yield Case("Tile", {0: axis, 1: 2}, [shape])
            for operation in 0, 2, 3, 4, 5, 6, 8:
                settings = {0: operation, 1: 0, **_array(3, axis), 4: 1, 5: 1}
                yield Case("Reduction", settings, [shape], (0.5, 1.25))
            for more in 1, 4, 8:
                other, whole = ((*shape[:axis], n, *shape[axis + 1 :]) for n in (more, size + more))
                yield Case("Concat", {0: axis}, [shape, other])
                yield Case("Slice", {**_array(0, size, -233), 1: axis}, [whole])
                yield Case("CopyTo", _array(9, size) | _array(11, axis), [whole, other])
                for start in 0, more:
                    ends = _array(9, start) | _array(10, start + size) | _array(11, axis)
                    yield Case("Crop", ends, [whole])
        for mode, pad in product((0, 1, 2), (1, 2, 4)):
            sides = dict.fromkeys((0, 1, 2, 3) if rank > 1 else (2, 3), pad)
            if mode < 2 or min(shape[-2:]) > pad:
                yield Case("Padding", {**sides, 4: mode, 5: 0.5}, [shape])
            if rank > 2 and not mode:
                yield Case("Padding", {5: 0.5, 7: pad, 8: 4}, [shape])


FAMILIES = (
    convolutions, rows, products, quantized, attention, recurrences, poolings, resampling,
    elementwise, norms, along_axes,
)  # fmt: skip


def all_cases() -> list[Case]:
    return [case for family in FAMILIES for case in family()]
