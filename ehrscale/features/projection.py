"""Applying a choice of columns to cells, stored or fresh."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from ehrscale.core.arrays import filled
from ehrscale.core.cells import Cells
from ehrscale.kernels.cells import pick_columns
from ehrscale.kernels.jit import Array


class ColumnPicker:
    """Turns cells into sparse rows over some of one block's columns.

    The cells must hold `measures`, which default to just those that the columns use.
    """

    def __init__(self, columns: pl.DataFrame, measures: Sequence[str] | None = None) -> None:
        self.width = len(columns)
        self.measures = list(measures or columns["aggregation"].unique(maintain_order=True))
        keys = [columns[name].to_arrow() for name in ("code", "window", "aggregation")]
        self._codes, self._windows = keys[0].unique(), keys[1].unique()
        axes = self._codes, self._windows, pl.Series(self.measures).to_arrow()
        self._column_of = np.full([len(axis) for axis in axes], -1, np.int32)
        self._column_of[tuple(map(_positions, keys, axes))] = np.arange(self.width)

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


def _positions(texts: pa.Array, among: pa.Array) -> Array:
    found = pc.index_in(texts.cast(among.type), among)
    return filled(found, -1)
