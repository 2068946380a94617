"""Applying a choice of columns to cells, stored or fresh."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.cells import Cells
from ehrscale.kernels.cells import pick_columns
from ehrscale.kernels.jit import Array


class ColumnPicker:
    """Turns cells into sparse rows over some of one block's columns.

    Args:
        columns: The `code`, `window` and `aggregation` of each column wanted, in order.
        measures: Those that the cells will hold. By default, just those that the columns use.
    """

    def __init__(self, columns: pl.DataFrame, measures: Sequence[str] | None = None) -> None:
        self.width = len(columns)
        self.measures = list(measures or columns["aggregation"].unique(maintain_order=True))
        codes, windows = columns["code"].to_arrow(), columns["window"].to_arrow()
        self._codes = codes.unique()
        self._windows = windows.unique()
        code = _positions(codes, self._codes)
        window = _positions(windows, self._windows)
        measure = _positions(columns["aggregation"].to_arrow(), pl.Series(self.measures).to_arrow())
        # By code, window and measure: the position of its column, or -1.
        shape = len(self._codes), len(self._windows), len(self.measures)
        self._column_of = np.full(shape, -1, np.int32)
        self._column_of[code, window, measure] = np.arange(self.width)

    def pick(self, batches: Iterable[Cells], rows: Array) -> Iterator[csr_matrix]:
        """Pick some rows, and the columns, out of a partition's cells.

        Args:
            batches: The cells, in order of row.
            rows: The positions of the rows wanted, ascending.

        Yields:
            Matrices that together hold just those rows, whether they have cells or not.
        """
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
    """Each text's position among some that are distinct, or -1."""
    return to_numpy_filled(pc.index_in(texts.cast(among.type), among), -1)
