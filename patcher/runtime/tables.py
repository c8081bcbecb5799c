"""Embeddings that are tied to a model's head, and so are read from the head's own weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Table:
    """Where the rows lie in the .bin. Each offset is in bytes."""

    blob: str  # which takes the rows
    bin: str  # relative to the manifest
    offset: int
    rows: int
    width: int
    dtype: str
    scales: int | None = None  # by which int8 values are divided
    block: int | None = None  # of values in a row that share one; by default all values do
    row_factors: int | None = None  # which then multiply them
    column_factors: int | None = None


class Rows:
    """A table in memory, so that a later export to the same file cannot change it."""

    def __init__(self, table: Table, path: Path) -> None:
        def stored(offset: int | None, *shape: int, dtype: str = "<f4") -> np.ndarray:
            if offset is None:
                return np.broadcast_to(np.float32(1), shape)
            return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)

        self._block = table.block or table.width
        blocks = -(-table.width // self._block)
        scales = stored(table.scales, table.rows if table.block else 1, blocks)
        self._scales = np.broadcast_to(scales, (table.rows, blocks))
        self._values = stored(table.offset, table.rows, table.width, dtype=table.dtype)
        self._by_row = stored(table.row_factors, table.rows, 1)
        self._by_column = stored(table.column_factors, table.width)

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        scales = self._scales[ids].repeat(self._block, -1)[..., : self._by_column.size]
        return self._values[ids] / scales * self._by_row[ids] * self._by_column
