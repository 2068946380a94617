"""Sparse batches as dense arrays, wide tables and long tables."""

from typing import Literal

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
lazy import psutil

from ehrscale.core.errors import SpecError
from ehrscale.core.limits import memory_limit
from ehrscale.core.schema import ROW_KEYS
from ehrscale.kernels.cells import fill_dense
from ehrscale.kernels.jit import Array
from ehrscale.store.matrix import FeatureBatch

# The rest of the free memory is left for the sparse rows that a dense array is made from.
_MAX_SHARE_OF_MEMORY = 0.6


def dense(values: csr_matrix, columns: pl.DataFrame, order: Literal["C", "F"] = "C") -> Array:
    """Fill in the empty cells of a sparse matrix.

    Args:
        values: Rows by columns.
        columns: Their table, in which `empty` says whether an empty cell is 0 or missing.
        order: `F` keeps each column contiguous, so that it becomes a series without a copy.

    Returns:
        A float32 array, with NaN for missing values.
    """
    filled = np.empty(values.shape, np.float32, order)
    filled[:] = columns["empty"].to_numpy()
    fill_dense(values.indptr, values.indices, values.data, filled)
    return filled


def as_columns(values: Array, columns: pl.DataFrame) -> list[pl.Series]:
    """Cut a dense array into the columns of a table.

    Args:
        values: Rows by columns.
        columns: Their table.

    Returns:
        A named series for each column, with null in place of NaN.
    """
    return [
        pl.Series(name, values[:, i], nan_to_null=True) for i, name in enumerate(columns["name"])
    ]


def wide(batch: FeatureBatch, columns: pl.DataFrame) -> pl.DataFrame:
    """Make a table with a column for each feature.

    Args:
        batch: Rows and their values.
        columns: The table of its columns.

    Returns:
        The batch's rows, followed by the features.
    """
    return batch.rows.hstack(as_columns(dense(batch.values, columns, "F"), columns))


def long(batch: FeatureBatch, columns: pl.DataFrame) -> pl.DataFrame:
    """Make a table with a row for each filled cell.

    Args:
        batch: Rows and their values.
        columns: The table of its columns.

    Returns:
        `subject_id`, `prediction_time`, `feature` and `value`.
    """
    values = batch.values
    row = np.repeat(np.arange(len(batch.rows), dtype=np.uint32), np.diff(values.indptr))
    return batch.rows.select(ROW_KEYS)[row].with_columns(
        feature=columns["name"].gather(values.indices), value=pl.Series(values.data)
    )


def by_subject(batch: FeatureBatch) -> FeatureBatch:
    """Sort a batch by subject and time.

    Args:
        batch: Rows in their stored order.

    Returns:
        The same rows and values. Rows with equal keys keep their order.
    """
    order = batch.rows.select(pl.arg_sort_by(ROW_KEYS, maintain_order=True)).to_series().to_numpy()
    return FeatureBatch(batch.rows[order], batch.values[order])


def refuse_oversize(rows: int, columns: int) -> None:
    """Refuse a dense float32 array that would not fit in memory, before any of it is read.

    Args:
        rows: Its height.
        columns: Its width.

    Raises:
        SpecError: With the sparse and streaming forms that would fit.
    """
    needed = 4 * rows * columns
    free = psutil.virtual_memory().available
    free = min(free, max(memory_limit() - psutil.Process().memory_info().rss, 0))
    if needed > _MAX_SHARE_OF_MEMORY * free:
        raise SpecError(
            f"{rows:,} rows by {columns:,} columns take {needed / 1e9:,.1f} GB when dense, and "
            f"{free / 1e9:,.1f} GB of memory is free. Use a sparse form (`to_scipy()`, "
            "`to_polars(long=True)`, `--long`), stream with `batches()`, or select less."
        )
