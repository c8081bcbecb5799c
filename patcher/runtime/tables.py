"""Embeddings that are tied to a model's head, and so are read from the head's own weights."""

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

    def look_up(self, folder: Path, ids: np.ndarray) -> np.ndarray:
        def stored(offset: int, *shape: int, dtype: str = "<f4") -> np.ndarray:
            return np.memmap(folder / self.bin, dtype, "r", offset, shape)

        rows = np.array(
            stored(self.offset, self.rows, self.width, dtype=self.dtype)[ids], np.float32
        )
        if self.scales and self.block:
            scales = stored(self.scales, self.rows, -(-self.width // self.block))[ids]
            rows /= scales.repeat(self.block, -1)[..., : self.width]
        elif self.scales:
            rows /= stored(self.scales, 1)
        if self.row_factors is not None:
            rows *= stored(self.row_factors, self.rows, 1)[ids]
        if self.column_factors is not None:
            rows *= stored(self.column_factors, self.width)
        return rows
