"""Stores a table once, where several layers or graphs have it.

No stock layer can use another's weights, and a constant is copied on every run. So one layer keeps
the table, and the loader feeds the others' rows from that layer's place in the file.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from patcher.bundle.bundle import Graph
from patcher.net.layers import Layer
from patcher.net.linear import is_linear_gemm, matrix_of
from patcher.net.precision import Place
from patcher.net.settings import OUTPUTS
from patcher.runtime.manifest import Blob
from patcher.runtime.tables import Table


def written_with_tables_once(graphs: Sequence[Graph], scratch: Path) -> list[Graph]:
    """The first graph keeps the tables, in a linear layer if one has the same weights."""
    written: list[Graph] = []
    for graph in graphs:
        holder = written[0] if written else graph
        ties = {blob.name: tie for blob in graph.ports.inputs if (tie := _tie(graph, blob, holder))}
        fed = {x.name: Layer("Input", f"{x.name}_given", (), x.outputs) for x, _ in ties.values()}
        net = graph.net.rewritten(lambda x, fed=fed: [fed.get(x.name, x)])  # type: ignore[misc]
        written.append(graph := replace(graph, net=net).written(scratch))
        inputs = [
            replace(blob, table=_table(*ties[blob.name], written[0])) if blob.name in ties else blob
            for blob in graph.ports.inputs
        ]
        written[-1] = replace(graph, ports=replace(graph.ports, inputs=inputs))
    return written


def _tie(graph: Graph, ids: Blob, holder: Graph) -> tuple[Layer, str] | None:
    """A table that this input indexes, and the name of another layer that has its weights."""
    net, forms = graph.net, holder.precision.quantized
    readers = net.readers_of(net.writers[ids.blob])
    readers += [x for split in readers if split.kind == "Split" for x in net.readers_of(split)]
    keepers = [x for x in holder.net if _is_table(x) and holder is not graph]
    keepers += [x for x in holder.net if x.kind == "InnerProduct" or is_linear_gemm(x)]
    for embed in filter(_is_table, readers):
        for keeper in (x for x in reversed(keepers) if x.name not in forms or forms[x.name].rows):
            if np.array_equal(_rows_of(keeper), _rows_of(embed)):
                return embed, keeper.name
    return None


def _is_table(layer: Layer) -> bool:
    return layer.kind == "Embed" and len(layer.weights) == 1


def _rows_of(layer: Layer) -> np.ndarray:
    if not _is_table(layer):
        return matrix_of(layer)
    return layer.weights[0].values.reshape(-1, layer.setting(OUTPUTS))


def _table(embed: Layer, keeper: str, holder: Graph) -> Table:
    stored = holder.precision.applied_to(holder.net)
    layers, width = {layer.name: layer for layer in stored}, embed.setting(OUTPUTS)

    def offset(place: Place) -> int:
        return stored.offsets[place[0]][place[1]]

    matrix = layers[keeper].weights[0]
    shape = matrix.slot.count // width, width
    table = Table(
        embed.outputs[0], holder.ports.bin, offset((keeper, 0)), *shape, matrix.dtype.name
    )
    if not (form := holder.precision.quantized.get(keeper)) or not (rows := form.rows):
        return table
    by_row, by_column = (x and offset(x) for x in (rows.row_factors, rows.column_factors))
    scaled = replace(table, scales=offset(rows.scales), block=rows.block or None)
    return replace(scaled, row_factors=by_row, column_factors=by_column)
