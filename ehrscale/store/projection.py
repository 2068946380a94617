"""Applying a choice of columns to cells, stored or fresh."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.cells import PackedCells
from ehrscale.kernels.cells import pick_columns
from ehrscale.kernels.jit import Array


class ColumnPicker:
    """Turns cells into sparse rows over some of one block's columns.

    Args:
        columns: The `code`, `window` and `aggregation` of each column wanted, in order.
        measures: Those that the cells will hold, in their order.
    """

    def __init__(self, columns: pl.DataFrame, measures: Sequence[str]) -> None:
        self.width = len(columns)
        codes, windows = columns["code"].to_arrow(), columns["window"].to_arrow()
        self._codes = codes.unique()
        self._windows = windows.unique()
        code = _positions(codes, self._codes)
        window = _positions(windows, self._windows)
        measure = _positions(columns["aggregation"].to_arrow(), pl.Series(measures).to_arrow())
        # By code, window and measure: the position of its column, or -1. The last window is for
        # those that have no column.
        shape = len(self._codes), len(self._windows) + 1, len(measures)
        self._column_of = np.full(shape, -1, np.int32)
        self._column_of[code, window, measure] = np.arange(self.width)
        self._last: tuple[pa.Array, pa.Array, Array, Array] | None = None

    def pick(self, cells: PackedCells, rows: Array) -> csr_matrix:
        """Pick some rows, and the columns, out of a batch.

        Args:
            cells: The batch.
            rows: Positions in it, in any order.

        Returns:
            Those rows, whether they have cells or not.
        """
        code_of, column_of = self._lookups(cells)
        ends, columns, values = pick_columns(
            cells.full,
            cells.single,
            cells.of_single,
            code_of,
            column_of,
            self.width,
            rows.astype(np.int64),
        )
        # The copies free the room that the kernel did not need.
        return csr_matrix((values.copy(), columns.copy(), ends), shape=(len(rows), self.width))

    def _lookups(self, cells: PackedCells) -> tuple[Array, Array]:
        """The tables for a batch's own numbering, which is mostly that of the batch before."""
        last = self._last  # Another thread may replace it.
        if last and last[0].equals(cells.codes) and last[1].equals(cells.windows):
            return last[2], last[3]
        code_of = _positions(cells.codes, self._codes).copy()
        column_of = self._column_of.take(_positions(cells.windows, self._windows), axis=1)
        self._last = cells.codes, cells.windows, code_of, column_of
        return code_of, column_of


def _positions(texts: pa.Array, among: pa.Array) -> Array:
    """Each text's position among some that are distinct, or -1."""
    return to_numpy_filled(pc.index_in(texts.cast(among.type), among), -1)
