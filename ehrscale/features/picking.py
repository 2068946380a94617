"""Applying a choice of columns to cells, stored or fresh."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import csr_matrix

from ehrscale.cells import Cells
from ehrscale.kernels.cells import pick_columns
from ehrscale.kernels.jit import Array


class ColumnPicker:
    """Turns cells into sparse rows over some of one block's columns.

    The cells must hold `measures`, which default to just those that the columns use.
    """

    def __init__(self, columns: pl.DataFrame, measures: Sequence[str] | None = None) -> None:
        self.width = len(columns)
        self.measures = list(measures or columns["aggregation"].unique(maintain_order=True))
        self._codes = pl.Enum(columns["code"].unique(maintain_order=True))
        self._windows = pl.Enum(columns["window"].unique(maintain_order=True))
        axes = {"code": self._codes, "window": self._windows, "aggregation": pl.Enum(self.measures)}
        self._column_of = np.full([len(axis.categories) for axis in axes.values()], -1, np.int32)
        places = tuple(_positions(columns[name], axis) for name, axis in axes.items())
        self._column_of[places] = np.arange(self.width)

    def pick(self, batches: Iterable[Cells], rows: Array) -> Iterator[csr_matrix]:
        """Matrices that together hold the ascending `rows`, whether they have cells or not."""
        done = 0
        for cells in batches:
            stop = np.searchsorted(rows, cells.row[-1], side="right") if len(cells.row) else done
            ends, columns, values = pick_columns(
                cells.row,
                _positions(cells.codes, self._codes)[cells.code],
                _positions(cells.windows, self._windows)[cells.window],
                np.ascontiguousarray(cells.values),
                self._column_of,
                self.width,
                rows[done:stop].astype(np.int64),
            )
            yield csr_matrix((values, columns, ends), shape=(stop - done, self.width))
            done = int(stop)
        if done < len(rows):
            yield csr_matrix((len(rows) - done, self.width), dtype=np.float32)


def _positions(texts: pl.Series | pa.Array, among: pl.Enum) -> Array:
    found = pl.Series(texts).cast(among, strict=False).to_physical()
    return found.cast(pl.Int32).fill_null(-1).to_numpy()
