"""Keeps the table of native operators true: each converts with no rule, and rules are needed."""

import math

import judge
import pytest
import torch
import torch.nn.functional as F
from rule_cases import fixed, signed

from patcher.lowering.native import NATIVE, Kind

pytestmark = pytest.mark.slow

aten = torch.ops.aten

SHAPE = 1, 4, 7, 9
DOMAINS = {"acosh": (1.1, 9), **dict.fromkeys(["log", "log10", "log1p", "rsqrt", "sqrt"], (0.1, 9))}
DOMAINS |= dict.fromkeys(("acos", "asin", "atanh", "tan"), (-0.9, 0.9))
ARGUMENTS = {
    "clamp": (-0.5, 0.7), "hardtanh": (-0.5, 0.7), "leaky_relu": (0.3,), "elu": (0.7,),
    "celu": (0.7,), "rsub": (2.5,), "reshape": ([1, 14, 18],), "permute": ([0, 3, 1, 2],),
    "expand": ([3, 4, 7, 9],), "repeat": ([1, 2, 1, 3],), "slice": (2, 1, 5), "cumsum": (2,),
    "flip": ([1, 3],), "softmax": (1,), "amax": ([1, 3], True), "amin": ([2], True),
    "mean": ([2, 3], True), "sum": ([1], True), "prod": (2, True), "pad": ([1, 2, 0, 3],),
    "matmul": (fixed(1, 4, 9, 2),), "linear": (fixed(5, 9), fixed(5)),
    "layer_norm": ([9], fixed(9), fixed(9)), "rms_norm": ([9], fixed(9), 1e-3),
    "scaled_dot_product_attention": (fixed(1, 4, 3, 9), fixed(1, 4, 3, 2), fixed(1, 1, 7, 3)),
    "batch_norm": (*[fixed(4)] * 3, fixed(4).exp(), False, 0.1, 1e-3, False),
    "group_norm": (2, fixed(4), fixed(4)), "prelu": (fixed(4),),
    "upsample_nearest2d": ([9, 11], None), "upsample_bilinear2d": (None, False, [2.0, 3.0]),
    "upsample_bicubic2d": ([9, 11], True, None), "pixel_shuffle": (2,), "pixel_unshuffle": (1,),
    "im2col": ([2, 3], [1, 2], [1, 0], [2, 1]), "grid_sampler": (fixed(1, 3, 5, 2), 0, 1, True),
}  # fmt: skip


def native_call(op):
    """A function of one float input, and that input's shape."""
    name = op.overloadpacket.__name__
    if NATIVE[op].kind is Kind.BINARY:
        return lambda x: op(x, fixed(4, 1, 9)), SHAPE
    if name.endswith("d") and ("conv" in name or "pool" in name):
        n = int(name[-2])
        window = [[3] * n, [2] * n, [1] * n]
        arguments = [fixed(4, 4, *[2] * n), fixed(4), *window[1:]] if "conv" in name else window
        shape = (2, 4, 7, 6, 5)[: n + 2]
        return lambda x: op(x, *arguments[: 1 if "adaptive" in name else 4]), shape
    if name == "cat":
        return lambda x: op([x, fixed(1, 4, 2, 9)], 2), SHAPE
    if name == "col2im":
        return lambda x: op(x, [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]), (1, 8, 9)
    if name in ("log", "log10", "log1p", "reciprocal", "rsqrt"):
        return lambda x: op(x.abs() + 0.1), SHAPE
    return lambda x: op(x, *ARGUMENTS.get(name, ())), SHAPE


OPERATORS = [op for op in NATIVE if op.namespace == "aten" and op is not aten.embedding.default]
REWRITTEN = {aten.expand.default}  # it becomes `repeat`


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind is not Kind.EMBEDDING])
def test_native_operators_need_no_rule(kind, converts):
    ops = [op for op in OPERATORS if NATIVE[op].kind is kind]
    functions, shapes = zip(*map(native_call, ops), strict=True)
    bounds = [DOMAINS.get(op.overloadpacket.__name__, (-4, 4)) for op in ops]
    inputs = [torch.empty(shape).uniform_(*b) for shape, b in zip(shapes, bounds, strict=True)]
    converted = converts(
        lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)],
        *inputs,
        disable="exact_mish",
    )
    assert not converted.patches
    emitted = {node.target for node in converted.result.flat._program.graph.nodes}
    assert set(ops) - emitted <= REWRITTEN


def test_ids_that_only_embeddings_read_stay_int32(converts):
    converted = converts(torch.nn.Embedding(50, 4), torch.randint(50, (2, 7)))
    assert "Embed" in converted.layers
    assert converted.loaded.manifest.inputs[0].dtype == "int32"


STOCK_FAILS = {
    "comparison": lambda x: x * (x > 0),
    "where": lambda x: torch.where(fixed(9) > 0, x, -x),
    "variance": lambda x: x.var(1),
    "cube": lambda x: x**3,
    "remainder": lambda x: x % 3,
    "floor division": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "argmax": lambda x: x.argmax(1),
    "gather": lambda x: x[..., [3, 1, 4]],
    "strided slice": lambda x: x[..., 1::2],
    "uneven chunk": lambda x: x.chunk(2, -1),
    "circular padding": lambda x: F.pad(x, (1, 2, 0, 0), "circular"),
    "rank 6": lambda x: x.view(1, 2, 2, 7, 3, 3).permute(0, 2, 4, 1, 5, 3).flatten(1),
    "large softplus": lambda x: F.softplus(x * 100),
    "large log_softmax": lambda x: (x * 100).log_softmax(-1),
    "large logsigmoid": lambda x: F.logsigmoid(x * 100),
    "large logsumexp": lambda x: (x * 100).logsumexp(-1),
    "log of zero": lambda x: x.relu().log(),
    "infinite scalar": lambda x: x - math.inf,
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "softmin": lambda x: (-x).softmax(-1),
    "softsign": lambda x: x / (x.abs() + 1),
    "tanhshrink": lambda x: x - x.tanh(),
}
STOCK_SYMPTOMS = r"^(not ncnn layers|ncnn could not load|(extracting )?out\d|pnnx exited)"


@pytest.mark.parametrize("name", STOCK_FAILS)
def test_stock_pnnx_still_fails(name, stock, converts):
    """If this stops raising, pnnx has caught up, and the rule can give way to the table."""
    function, x = STOCK_FAILS[name], signed(*SHAPE)()
    converted = converts(function, x)
    expected = judge.reference(converted.model, (x,))
    with pytest.raises((judge.Mismatch, RuntimeError), match=STOCK_SYMPTOMS):
        judge.compare(expected, judge.run_ncnn(stock(function, x), (x,), len(expected)))
