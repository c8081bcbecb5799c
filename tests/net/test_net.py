"""`Net` reads and writes ncnn's files exactly, by a table that ncnn itself agrees with."""

import ctypes
import io
from pathlib import Path

import ncnn
import numpy as np
import pytest
import torch
from torch import nn

from patcher.net.layers import Layer, as_text
from patcher.net.layouts import LAYOUTS, slots_of
from patcher.net.net import Net
from patcher.net.precision import Precision, Reason
from patcher.net.weights import Weight

KERNEL = "0=4 1=3 5=1 6={}"
SETTINGS = {
    **{
        f"{name}{grouping}{rank}": [
            KERNEL.format(4 * channels * 3**axes) + groups,
            f"0=4 1=1 6={4 * channels}{groups}",
            *([] if axes == 3 else [f"0=4 1=3 5=1 {dynamic}=1{groups}"]),
        ]
        for name, dynamic in (("Convolution", 19), ("Deconvolution", 28))
        for grouping, groups, channels in (("", "", 2), ("DepthWise", " 7=4", 1))
        for rank, axes in (("1D", 1), ("", 2), ("3D", 3))
    },
    "BatchNorm": ["0=5"],
    "Bias": ["0=5"],
    "DeformableConv2D": [KERNEL.format(72)],
    "Embed": ["0=3 1=7 3=21", "0=3 1=7 2=1 3=21"],
    "GRU": ["0=3 1=45", "0=3 1=90 2=2"],
    "Gemm": [
        "",
        "4=1 7=3 9=5",
        *(f"5=1 6=1 7=3 8=7 9=5 10={broadcast}" for broadcast in range(-1, 5)),
    ],
    "GroupNorm": ["0=2 1=6", "0=2 1=6 3=0"],
    "InnerProduct": ["0=3 2=15", "0=3 1=1 2=15"],
    "InstanceNorm": ["0=5", "0=5 2=0"],
    "LSTM": ["0=3 1=60", "0=3 1=120 2=2", "0=2 1=120 2=2 3=3"],
    "LayerNorm": ["0=5", "0=5 2=0"],
    "MemoryData": ["0=5", "0=5 1=2 2=3", "0=5 1=2 11=4 2=3", "0=5 21=0"],
    "MultiHeadAttention": ["0=8 1=2 2=64", "0=8 1=2 2=48 3=5 4=7"],
    "Normalize": ["3=5 4=1"],
    "PReLU": ["0=5"],
    "Padding": ["0=1", "0=1 6=5"],
    "RMSNorm": ["0=5", "0=5 2=0"],
    "RNN": ["0=3 1=15", "0=3 1=30 2=2"],
    "Scale": ["0=5", "0=5 1=1", "0=-233"],
}


class NotingReader(ncnn.DataReader):
    """Gives ncnn zeros, and notes how many bytes it asks for each time."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def read(self, buffer, size):
        address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.memset(address(buffer, None), 0, size)
        self.sizes.append(size)
        return size


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_layout_is_what_ncnn_reads(kind):
    for words in SETTINGS[kind]:
        settings = {int(key): value for key, value in (word.split("=") for word in words.split())}
        layer = Layer(kind, "layer", () if kind == "MemoryData" else ("x",), ("y",), settings)
        net, reader = ncnn.Net(), NotingReader()
        assert net.load_param_mem(as_text([Layer("Input", "x", (), ("x",)), layer])) == 0
        assert net.load_model(reader) == 0
        pieces = [[4, 4 * s.count] if s.is_tagged else [4 * s.count] for s in slots_of(layer)]
        assert reader.sizes == [size for sizes in pieces for size in sizes], words


def test_stock_files_are_written_back_byte_for_byte(stock):
    """The `converts` fixture and the scoreboard check the same of every net that they make."""
    layers = nn.Conv2d(3, 5, 3), nn.PReLU(5), nn.GroupNorm(1, 5), nn.Flatten(), nn.Linear(45, 7)
    stem = stock(nn.Sequential(*layers), torch.randn(1, 3, 5, 5))
    files, copies = (
        [Path(f"{stem}.{n}.{end}") for end in ("param", "bin")] for n in ("ncnn", "copy")
    )
    Net.read(*files).write(*copies)
    assert [file.read_bytes() for file in copies] == [file.read_bytes() for file in files]


def test_fp16_weights_are_rounded_to_nearest_and_padded():
    weight = Weight.of(np.array([1 + 2**-10 * 0.75, 3e-6, -1], np.float32), is_tagged=True)
    net = Precision(fp16_weights=True).applied_to(
        Net((Layer("Embed", "e", (), (), {}, (weight,)),))
    )
    net.layers[0].weights[0].write(file := io.BytesIO())
    assert len(file.getvalue()) == 12
    stored = np.frombuffer(file.getvalue()[4:10], np.float16)
    assert stored.tolist() == [1 + 2**-10, pytest.approx(3e-6, rel=0.01), -1]


def tanh():
    return nn.Tanh(), torch.randn(1, 4)


def test_a_layer_that_the_table_lacks_is_still_verified(cli):
    """Quantize has a scale in the .bin. Here nothing reads its result."""
    layers = ["Input in0 0 1 in0", "Split s 1 2 in0 a b", "Quantize q 1 1 a c", "TanH t 1 1 b out0"]
    Path("net.param").write_text("\n".join(["7767517", "4 5", *layers]))
    Path("net.bin").write_bytes(np.ones(1, np.float32).tobytes())
    with pytest.raises(ValueError, match="has 4 bytes"):
        Net.read(Path("net.param"), Path("net.bin"))
    assert "Verified" in cli("verify", f"{__name__}:tanh", "--ncnn", "net.param").stdout


def test_a_layer_that_is_kept_for_its_sums_can_later_keep_its_weights_too():
    sums, weights = Reason("sums", rounds_weights=True), Reason("weights")
    precision = Precision(fp16_weights=True).keeping({"a": sums, "b": sums})
    precision = precision.keeping({"b": weights}).keeping({"b": sums})
    assert [precision.stores_fp16(name) for name in "ab"] == [True, False]
