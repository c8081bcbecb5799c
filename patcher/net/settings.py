"""The numbers by which a .param names each layer's settings, as ncnn's `load_param` has them."""

from enum import IntEnum

FEATURE_MASK = 31  # of every layer
OUTPUTS = 0  # of convolutions, InnerProduct and recurrent layers; also the width of a table
OPERATION = 0  # of BinaryOp, UnaryOp, Eltwise and Pooling
ACTIVATION, ACTIVATION_VALUES = 9, -23310  # of convolutions and InnerProduct
QUANTIZED = 18  # of Gemm and Embed
CONCAT_AXIS = RELU_SLOPE = 0
INTERP_HAS_REFERENCE = 5  # a second input, whose size the result takes
PERMUTE_ORDER, ELTWISE_FACTORS, MATMUL_TRANSPOSES_B, GRID_COORDINATES_FIRST = 0, -23301, 0, 3


class Conv(IntEnum):
    KERNEL_W, DILATION_W, STRIDE_W, PAD_LEFT, HAS_BIAS, WEIGHT_COUNT, GROUPS, INT8 = range(1, 9)
    KERNEL_H, DILATION_H, STRIDE_H, PAD_TOP, PAD_RIGHT, PAD_BOTTOM = range(11, 17)
    PAD_VALUE, DYNAMIC_WEIGHTS = 18, 19
    MORE_ROWS_IF_TRANSPOSED, DYNAMIC_WEIGHTS_IF_TRANSPOSED = 19, 28


class Activation(IntEnum):
    """Values of the setting `ACTIVATION`."""

    NONE, RELU, LEAKY_RELU = range(3)


class Gemm(IntEnum):
    ALPHA, BETA, TRANSPOSES_A, TRANSPOSES_B, HAS_A, HAS_B, HAS_C, M, N, K, C_FORM = range(11)
    OUTPUT_HAS_CHANNELS, TRANSPOSES_OUTPUT = 11, 14


class InnerProduct(IntEnum):
    HAS_BIAS, WEIGHT_COUNT = 1, 2


class Embed(IntEnum):
    ROWS, HAS_BIAS, WEIGHT_COUNT = range(1, 4)


class Recurrent(IntEnum):
    WEIGHT_COUNT, DIRECTION, HIDDEN = 1, 2, 3


class Attention(IntEnum):
    """SDPA has the last three."""

    WIDTH, HEADS, WEIGHT_COUNT, KEY_WIDTH, VALUE_WIDTH, HAS_MASK, SCALE, HAS_CACHE = range(8)


class Scalar(IntEnum):
    """Of a BinaryOp whose second operand is a setting."""

    IS_GIVEN, VALUE = 1, 2


class Shape(IntEnum):
    """Of Reshape and MemoryData."""

    W, H, C, FORMULA, D, BATCH_IN, BATCH_OUT, IS_RAW = 0, 1, 2, 6, 11, 12, 13, 21


class Crop(IntEnum):
    STARTS, ENDS, AXES = -23309, -23310, -23311
    STARTS_FORMULA, ENDS_FORMULA, AXES_FORMULA = range(19, 22)


class Slice(IntEnum):
    SIZES, AXIS = -23300, 1


class Padding(IntEnum):
    TOP, BOTTOM, LEFT, RIGHT = range(4)


class Pooling(IntEnum):
    KERNEL, STRIDE, PAD = range(1, 4)


class Clip(IntEnum):
    LEAST, MOST = range(2)


class Cast(IntEnum):
    FROM, TO = range(2)


class Softmax(IntEnum):
    AXIS, COUNTS_AXES_RIGHTLY = range(2)
