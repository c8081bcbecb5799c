"""Saves an ONNX model, and runs the saved file in onnxruntime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from patcher.devices.arrays import Arrays
from patcher.errors import ExportError, summarize
from patcher.onnx.files import open_session
from patcher.report.findings import Finding

_LARGEST_PROTOBUF = 2_000_000_000


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_onnx(model: ir.Model, path: Path, external: bool = False) -> list[Path]:
    weights = (value.const_value for value in model.graph.initializers.values())
    external = external or sum(x.nbytes for x in weights if x is not None) > _LARGEST_PROTOBUF
    ir.save(model, path, "protobuf", data_file(path).name if external else None)
    return [file for file in (path, data_file(path)) if file.exists()]


def run_onnx(path: Path, trials: Sequence[Arrays]) -> list[list[np.ndarray]]:
    try:
        session = open_session(path)
        names = [value.name for value in ir.load(path, "protobuf").graph.inputs]
        return [session.run(None, dict(zip(names, inputs, strict=True))) for inputs in trials]
    except Exception as error:
        message = "onnxruntime cannot run the ONNX file that was made; please report the model"
        raise ExportError([Finding("onnx-failed", message, why=summarize(error))]) from error
