"""The layers that onnxruntime's optimiser leaves in a file, other than attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher.errors import Unsupported
from patcher.onnx.operators.activations import hard_sigmoid, swish
from patcher.onnx.operators.convolution import CONVOLUTION, convolution
from patcher.onnx.operators.matrices import gemm, linear
from patcher.onnx.operators.normalization import layer_norm, rms_norm
from patcher.onnx.operators.registry import choose, reads
from patcher.onnx.values import is_known

_EPSILON = 1e-12
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Relu": lambda x: x.relu(),
    "Tanh": lambda x: x.tanh(),
    "Sigmoid": lambda x: x.sigmoid(),
    "HardSwish": lambda x, *_: F.hardswish(x),
    "LeakyRelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "Elu": lambda x, alpha: F.elu(x, alpha),
    "Clip": lambda x, low, high: x.clamp(low, high),
    "HardSigmoid": lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta),
}


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


@reads("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_plus(x, bias))


@reads("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_plus(x, bias), approximate="tanh")


@reads("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@reads("com.microsoft.FusedConv", **CONVOLUTION)
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Any = (),
    **geometry: Any,
) -> Tensor:
    y = _plus(convolution(x, weight, bias, group=group, **geometry), residual)
    return choose("activation", activation, _ACTIVATIONS)(y, *activation_params)


@reads("com.microsoft.FusedGemm", passes_on_to=gemm)
def fused_gemm(
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **options: Any,
) -> Tensor:
    numbers = [n for n in (activation_alpha, activation_beta) if n is not None]
    return choose("activation", activation, _ACTIVATIONS)(gemm(*operands, **options), *numbers)


@reads("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.movedim(0, -2) if batch else x
        return x.mT if matrix and x.ndim > 1 else x

    has_weights = is_known(b) and b.ndim == 2
    a, b = turned(a, transBatchA, transA), turned(b, transBatchB, transB)
    return linear(a, b.T * alpha) if has_weights else a @ b * alpha


@reads("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Any:
    total = _plus(x, bias, skip)
    return layer_norm(total, gain, shift, epsilon=epsilon), None, None, total


@reads("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> Any:
    total = _plus(x, bias, skip)
    return rms_norm(total, gain, epsilon=epsilon), None, None, total


@reads("com.microsoft.EmbedLayerNormalization")
def embed_and_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Any:
    placed = places[: ids.shape[1]] if positions is None else F.embedding(positions, places)
    total = F.embedding(ids, words) + placed
    if segment_ids is not None and segments is not None:
        total = total + F.embedding(segment_ids, segments)
    lengths = torch.zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1)
    y = layer_norm(total, gain, shift, epsilon=epsilon)
    return y, lengths.int() if mask_index_type else None, total


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The low bits of a byte come first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).flatten(-2).float()


@reads(
    "com.microsoft.MatMulNBits",
    no_effect=["accuracy_level"], defaults={"weight_prepacked": 0}, limits="stored weights",
)  # fmt: skip
def low_bit_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    if not is_known(codes, scales, zeros, groups) or 8 % bits:
        raise Unsupported("it needs stored weights of 2, 4 or 8 bits")
    blocks = torch.arange(K) // block_size if groups is None else groups[:K].long()
    middle: Any = 2 ** (bits - 1)
    if zeros is not None:
        rows = zeros.reshape(N, -1)
        middle = (rows if rows.is_floating_point() else _unpacked(rows, bits))[:, blocks]
    weight = _unpacked(codes.reshape(N, -1), bits)[:, :K] - middle
    return linear(x, weight * scales.reshape(N, -1)[:, blocks], bias)
