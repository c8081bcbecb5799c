"""Writes down, for the manifest, what a graph takes and gives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from patcher.errors import ExportError
from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import expression_of
from patcher.interface.size_conditions import ValidSizes
from patcher.report.findings import Finding
from patcher.runtime.formulas import names_in
from patcher.runtime.manifest import Blob, Ports
from patcher.runtime.schedule import FORWARD
from patcher.torch_private import PythonPrinter

Fields = list[dict[str, Any]]  # for each blob, those of `Blob` that have defaults


def note_blobs(captured: Program, inputs: Fields, outputs: Fields) -> None:
    """Leaves in the graph what its types do not tell, for `describe`."""
    captured.graph.output_node().meta["blobs"] = {"in": inputs, "out": outputs}


def describe(
    captured: Program,
    input_names: Sequence[str],
    output_names: Sequence[str],
    fed_as: Sequence[torch.dtype],
    batch_axes: Mapping[str, int | None],
    valid: ValidSizes,
) -> Ports:
    sizes, noted = captured.sizes, captured.graph.output_node().meta.get("blobs")
    readable = {s: sympy.Symbol(f"size{n}", integer=True) for n, s in enumerate(valid.ranges)}

    def formula(expression: sympy.Basic) -> int | str:
        if not expression.free_symbols:
            return int(expression)
        text = PythonPrinter().doprint(sizes.current(expression).xreplace(readable))
        return re.sub(r"^\((\w+ % \d+)\)(?= [=<])", r"\1", text)

    def blobs(
        prefix: str, names: Sequence[str], nodes: list, dtypes: Sequence[torch.dtype]
    ) -> list[Blob]:
        return [
            Blob(
                name,
                f"{prefix}{index}",
                [formula(expression_of(size)) for size in type_of(node).shape],
                "float32" if dtype == torch.float32 else "int32",
                _numpy_name(type_of(node).dtype),
                batch_axes.get(f"{prefix}{index}"),
                **(noted[prefix][index] if noted else {}),
            )
            for index, (name, node, dtype) in enumerate(zip(names, nodes, dtypes, strict=True))
        ]

    inputs = blobs("in", input_names, captured.inputs, fed_as)
    _require_known_sizes(inputs)
    return Ports(
        FORWARD,
        "",
        "",
        inputs,
        blobs("out", output_names, captured.outputs, [torch.float32] * len(output_names)),
        {str(readable[s]): {"min": low, "max": high} for s, (low, high) in valid.ranges.items()},
        [str(formula(condition)) for condition in valid.conditions],
    )


def _require_known_sizes(inputs: list[Blob]) -> None:
    """The loader makes up the state and the noise, in shapes that it reads off the other inputs."""
    given = {size for blob in inputs if not blob.role for size in blob.shape}
    for blob in (blob for blob in inputs if blob.role):
        if any(names_in(size) - given for size in blob.shape):
            message = f"the shape of {blob.name} does not follow from those of the caller's inputs"
            advice = "give it the same size in both examples"
            raise ExportError([Finding("fixed-size", message, next=advice)])


def _numpy_name(dtype: torch.dtype) -> str:
    return "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
