"""Where values leave the GPU and come back, when a net runs on Vulkan. Each trip waits for it."""

from collections.abc import Iterable

from patcher.net.kinds import is_convolution, is_product
from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.precision import NO_VULKAN
from patcher.net.settings import FEATURE_MASK, Conv

# The kinds that have a file in ncnn's src/layer/vulkan.
_ON_VULKAN = """
AbsVal BatchNorm BinaryOp Cast CELU Clip Concat Convolution Convolution1D ConvolutionDepthWise Crop
Deconvolution DeconvolutionDepthWise DeepCopy Dequantize Dropout Eltwise ELU Erf Flatten GELU Gemm
GroupNorm HardSigmoid HardSwish InnerProduct InstanceNorm Interp LayerNorm LRN MemoryData Mish
MultiHeadAttention Noop Normalize Packing Padding Permute PixelShuffle Pooling PReLU PriorBox
Quantize Reduction ReLU Reorg Requantize Reshape RMSNorm RotaryEmbed Scale SDPA SELU Shrink
ShuffleChannel Sigmoid Slice Softmax Softplus Split Swish TanH Tile UnaryOp Unfold
""".split()  # noqa: SIM905


def runs_on_gpu(layer: Layer) -> bool:
    if is_convolution(layer):
        pads_int8 = layer.setting(Conv.INT8) and float(layer.settings.get(Conv.PAD_VALUE, 0))
        if pads_int8 or len(layer.inputs) > 1:  # its weights are an input
            return False
    return layer.kind in _ON_VULKAN and not layer.setting(FEATURE_MASK) & NO_VULKAN


def round_trips(net: Net) -> list[Layer]:
    """The layers on the CPU that read from the GPU, between two products that run there."""
    ends = {layer.name for layer in net if is_product(layer) and runs_on_gpu(layer)}
    after, before = set(ends), set(ends)

    def writers(layer: Layer) -> Iterable[Layer]:
        return (net.writers[blob] for blob in layer.inputs)

    for layer in net:
        if any(x.name in after for x in writers(layer)):
            after.add(layer.name)
    for layer in reversed(net.layers):
        if layer.name in before:
            before.update(x.name for x in writers(layer))
    return [
        layer
        for layer in net
        if layer.name in before
        and not runs_on_gpu(layer)
        and any(x.name in after and runs_on_gpu(x) for x in writers(layer))
    ]


def cause_of(layer: Layer) -> str:
    return "layers in fp32" if layer.setting(FEATURE_MASK) & NO_VULKAN else layer.kind
