"""Example inputs for an ONNX model, from the shapes that it declares."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from patcher.errors import UsageError, summarize
from patcher.graph.types import TensorType
from patcher.onnx.files import read_onnx
from patcher.onnx.model import OnnxModel
from patcher.sources.example_values import example_values
from patcher.sources.source import Source

# For two examples: the sizes tried for an open first axis, and for any other open axis.
_BATCHES = ((2, 3), (1, 1))
_SIZES = ((64, 96), (224, 448), (16, 24))


def load_onnx_file(path: Path) -> Source:
    """Open sizes stay dynamic if the model runs at some usual ones. Else the user gives them."""
    model = OnnxModel(read_onnx(path))
    try:
        model.open()
    except Exception as error:
        raise UsageError(f"onnxruntime cannot run {path}: {summarize(error)}") from error
    for first, second in _candidates(model.model):
        with suppress(Exception):  # the sizes or the values are not ones that it takes
            for example in (first, second):
                model(**example)
            is_fixed = all(first[name].shape == second[name].shape for name in first)
            return Source(model, path.stem, path, first, None if is_fixed else second)
    return Source(model, path.stem, path, _example(model.model, 1, _SIZES[0][0]))


def _candidates(model: ir.Model) -> Iterator[list[dict[str, Tensor]]]:
    seen = set()
    for sizes in _SIZES:
        for batches in _BATCHES:
            pair = [_example(model, *choice) for choice in zip(batches, sizes, strict=True)]
            if (shapes := tuple(x.shape for each in pair for x in each.values())) not in seen:
                seen.add(shapes)
                yield pair


def _example(model: ir.Model, batch: int, size: int) -> dict[str, Tensor]:
    def tensor(value: Any) -> Tensor:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise UsageError(f"the input {value.name} is not a tensor of known rank")
        sizes = [
            n if isinstance(n, int) and n > 0 else size if axis else batch
            for axis, n in enumerate(value.shape)
        ]
        dtype = value.dtype.numpy().name
        if not hasattr(torch, dtype) or dtype == "object":
            raise UsageError(f"the input {value.name} holds {value.dtype.name}, not numbers")
        return example_values(
            value.name, TensorType(tuple(sizes), getattr(torch, dtype)), "signed", 2
        )

    return {str(value.name): tensor(value) for value in model.graph.inputs}
