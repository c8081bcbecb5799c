"""Writes down, for the manifest, what a graph takes and gives."""

from collections.abc import Mapping, Sequence

import sympy
import torch

from patcher.graph.ir import Program, type_of
from patcher.graph.sizes import expression_of
from patcher.runtime.manifest import Blob, Manifest
from patcher.toolchain.pnnx_runner import SCRATCH_NAMES
from patcher.torch_private import PythonPrinter
from patcher.verify.size_conditions import ValidSizes


def describe(
    captured: Program,
    input_names: Sequence[str],
    output_names: Sequence[str],
    fed_as: Sequence[torch.dtype],
    batch_axes: Mapping[str, int | None],
    valid: ValidSizes,
) -> Manifest:
    sizes = captured.sizes
    readable = {s: sympy.Symbol(f"size{n}", integer=True) for n, s in enumerate(valid.ranges)}

    def formula(expression: sympy.Basic) -> int | str:
        if not expression.free_symbols:
            return int(expression)
        return PythonPrinter().doprint(sizes.current(expression).xreplace(readable))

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
            )
            for index, (name, node, dtype) in enumerate(zip(names, nodes, dtypes, strict=True))
        ]

    return Manifest(
        SCRATCH_NAMES["ncnnparam"],
        SCRATCH_NAMES["ncnnbin"],
        blobs("in", input_names, captured.inputs, fed_as),
        blobs("out", output_names, captured.outputs, [torch.float32] * len(output_names)),
        {str(readable[s]): {"min": low, "max": high} for s, (low, high) in valid.ranges.items()},
        [str(formula(condition)) for condition in valid.conditions],
    )


def _numpy_name(dtype: torch.dtype) -> str:
    return "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
