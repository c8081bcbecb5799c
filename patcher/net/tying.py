"""The pass that stores tied embeddings once.

No stock layer both looks rows up and multiplies by them, and a constant is copied on every run. So
the head keeps the table, and the loader reads the rows that it needs from the head's place in the
file.
"""

from dataclasses import dataclass, replace

import numpy as np

from patcher.net.layers import Layer
from patcher.net.linear import is_linear_gemm, matrix_of
from patcher.net.net import Net
from patcher.net.precision import Place, Precision
from patcher.runtime.tables import Table


@dataclass(frozen=True)
class Tie:
    embed: Layer
    head: str  # a layer of the decoder

    def without_table(self, net: Net) -> Net:
        """The table's result becomes an input."""
        rows = Layer(
            "Input", f"{self.embed.name}_given", (), self.embed.outputs, origin=self.embed.origin
        )
        return net.rewritten(lambda x: [rows if x.outputs == rows.outputs else x])

    def can_be_read(self, decoder: Precision) -> bool:
        return self.head not in decoder.quantized or bool(decoder.quantized[self.head].rows)

    def table(self, decoder: Net, precision: Precision, file: str) -> Table:
        """`decoder` is as it is written to `file`."""
        layers, width = {layer.name: layer for layer in decoder}, self.embed.setting(0)

        def offset(place: Place) -> int:
            return decoder.offsets_of(layers[place[0]])[place[1]]

        matrix = layers[self.head].weights[0]
        shape = matrix.slot.count // width, width
        table = Table(
            self.embed.outputs[0], file, offset((self.head, 0)), *shape, matrix.dtype.name
        )
        if not (form := precision.quantized.get(self.head)) or not (rows := form.rows):
            return table
        by_row, by_column = (x and offset(x) for x in (rows.row_factors, rows.column_factors))
        return replace(
            table,
            scales=offset(rows.scales),
            block=rows.block or None,
            row_factors=by_row,
            column_factors=by_column,
        )


def find_tie(net: Net, ids: str, decoder: Net) -> Tie | None:
    """A table that this input of `net` indexes, and that a layer of the decoder has too."""
    heads = [x for x in decoder if x.kind == "InnerProduct" or is_linear_gemm(x)]
    readers = net.readers_of(net.writers[ids])
    readers += [x for split in readers if split.kind == "Split" for x in net.readers_of(split)]
    for embed in (x for x in readers if x.kind == "Embed" and len(x.weights) == 1):
        table = embed.weights[0].values.reshape(-1, embed.setting(0))
        for head in (x for x in reversed(heads) if np.array_equal(matrix_of(x), table)):
            return Tie(embed, head.name)
    return None
