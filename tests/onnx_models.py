"""ONNX files for the tests, made with PyTorch's exporter as users' files are."""

import warnings

import onnx
import onnxruntime
import torch
from scans import FourWayScan, scan_loop


class CustomScan(torch.autograd.Function):
    """Exports as DepthART's operator does."""

    @staticmethod
    def forward(context, u, delta, A, B, C, D, bias, softplus):
        delta = delta.repeat_interleave(u.shape[1] // delta.shape[1], 1)
        B, C = (v if v.ndim == 4 else v[:, None] for v in (B, C))
        return scan_loop(u, delta, A, B, C, D, bias, softplus)

    @staticmethod
    def symbolic(graph, *operands):
        options = {"delta_softplus_i": operands[-1], "out_float_i": 0}
        absent = graph.op("prim::Constant")
        absent.setType(torch.OptionalType.ofTensor())
        given = [absent if operand is None else operand for operand in operands[:-1]]
        return graph.op("com.depthart::SelectiveScan", *given, **options)


def vision_block():
    return FourWayScan(lambda *operands: CustomScan.apply(*operands, True), width=8).eval()


def save(model, path, *inputs, opset=17, dynamic=None):
    names = [f"x{index}" for index in range(len(inputs))]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        axes = dynamic and dict.fromkeys(names, dynamic)
        options = {"input_names": names, "opset_version": opset, "dynamic_axes": axes}
        torch.onnx.export(model, inputs, path, dynamo=False, **options)


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}
