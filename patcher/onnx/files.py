"""ONNX files: reading them, and running them in onnxruntime as the reference."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from patcher.errors import UsageError, summarize
from patcher.onnx.scan import SCAN, plain_recurrence, splice

_FATAL_ONLY = 4  # an error is raised as well as logged


def read_onnx(path: Path) -> ir.Model:
    """The model with its external data, and with its functions written out."""
    try:
        model = ir.load(path, format="protobuf")
        if not model.graph.outputs:
            raise ValueError("it has no graph")
        for value in model.graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                model.meta.setdefault("files", set()).add(Path(tensor.path))
        ir.external_data.load_to_model(model)
        for name in model.graph.initializers:  # old exporters list the weights as inputs
            for value in [value for value in model.graph.inputs if value.name == name]:
                model.graph.inputs.remove(value)
        model.ir_version = max(model.ir_version, 4)
        TopologicalSortPass()(InlinePass()(model))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:
        raise UsageError(f"{path} is not a whole ONNX model ({summarize(error)})") from error
    return model


def scans_in(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == SCAN]


class Session:
    """onnxruntime, with each custom scan as the plain recurrence. It also shows `inner` values."""

    def __init__(self, model: ir.Model, inner: Iterable[str] = ()) -> None:
        model = model.clone()
        for node in scans_in(model):
            splice(node, plain_recurrence(node), node.inputs)
        for node in model.graph.all_nodes():  # it permits int8 activations, and needs none
            node.attributes.pop("accuracy_level", None)
        values = ir.convenience.create_value_mapping(model.graph)
        shown = [values[name] for name in dict.fromkeys(inner)]
        model.graph.outputs.extend(value for value in shown if not value.is_graph_output())
        self._names = [value.name for value in model.graph.outputs]
        self._folder = tempfile.TemporaryDirectory(prefix="pnnx-patcher-")
        path = Path(self._folder.name) / "model.onnx"
        ir.save(model, path, external_data="model.data", size_threshold_bytes=1 << 16)
        self._session = open_session(path)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[Any, np.ndarray]:
        return dict(zip(self._names, self._session.run(None, dict(inputs)), strict=True))


def open_session(path: Path) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
