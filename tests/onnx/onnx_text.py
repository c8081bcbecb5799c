"""ONNX files from the standard's text form, and two ways to judge them by onnxruntime."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

import patcher
from patcher.onnx.model import OnnxModel


def randn(*shape):
    return torch.randn(shape).numpy()


def integers(low, high, *shape, dtype=np.int64):
    return torch.randint(low, high, shape).numpy().astype(dtype)


@dataclass
class File:
    proto: onnx.ModelProto

    @staticmethod
    def of(text, opset=17, **weights):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        proto = onnx.parser.parse_model(f"{header} net {text}")
        for name, value in weights.items():
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return File(proto)

    @staticmethod
    def computing(nodes, inputs, opset=17, **weights):
        """Its outputs are the values that no node reads."""
        file = File.of(f"() => () {{ {nodes} }}", opset, **weights)
        graph = file.proto.graph
        for name, x in inputs.items():
            dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, x.shape))
        read = {"", *(name for node in graph.node for name in node.input)}
        results = (name for node in graph.node for name in node.output if name not in read)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        return file

    def expected(self, *inputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.proto.SerializeToString(), options)
        names = [value.name for value in self.proto.graph.input]
        return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))

    def replayed(self, *inputs):
        model = OnnxModel(ir.from_proto(self.proto))
        results = model.replay(lambda origin: None, *map(torch.tensor, inputs))
        return [x.numpy() for x in results.values()]

    def convert(self, cli, *examples, words=(), status=0):
        """Returns what the command printed."""
        onnx.save(self.proto, "net.onnx")
        names = [value.name for value in self.proto.graph.input]
        for key, example in zip(("input", "input2"), examples, strict=False):
            np.savez(key, **dict(zip(names, example, strict=True)))
            words = [*words, f"{key}={key}.npz"]
        return cli("convert", "net.onnx", "fp16=0", *words, status=status).stdout

    def assert_matches_in_ncnn(self, *inputs):
        assert_same(patcher.load("net")(*inputs).values(), self.expected(*inputs))


def layers():
    return [line.split()[0] for line in Path("net.ncnn.param").read_text().splitlines()[2:]]


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        slack = 1e-4 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, slack)
