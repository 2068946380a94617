"""Sparse batches as dense arrays, wide tables and long tables."""

from typing import Literal

import numpy as np
import polars as pl
import psutil
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError
from ehrscale.core.schema import ROW_KEYS
from ehrscale.features.matrix import FeatureBatch
from ehrscale.kernels.cells import fill_dense
from ehrscale.kernels.jit import Array

_WORTH_CHECKING = 1 << 28


def dense(values: csr_matrix, columns: pl.DataFrame, order: Literal["C", "F"] = "C") -> Array:
    """Each empty cell holds its column's empty value: 0 or NaN."""
    filled = np.empty(values.shape, np.float32, order)
    filled[:] = columns["empty"].to_numpy()
    fill_dense(values.indptr, values.indices, values.data, filled)
    return filled


def as_columns(values: Array, columns: pl.DataFrame) -> list[pl.Series]:
    return [
        pl.Series(name, values[:, i], nan_to_null=True) for i, name in enumerate(columns["name"])
    ]


def wide(batch: FeatureBatch, columns: pl.DataFrame) -> pl.DataFrame:
    return batch.rows.hstack(as_columns(dense(batch.values, columns, "F"), columns))


def long(batch: FeatureBatch, columns: pl.DataFrame) -> pl.DataFrame:
    values = batch.values
    row = np.repeat(np.arange(len(batch.rows), dtype=np.uint32), np.diff(values.indptr))
    return batch.rows.select(ROW_KEYS)[row].with_columns(
        feature=columns["name"].gather(values.indices), value=pl.Series(values.data)
    )


def by_subject(batch: FeatureBatch) -> FeatureBatch:
    order = batch.rows.select(pl.arg_sort_by(ROW_KEYS, maintain_order=True)).to_series().to_numpy()
    return FeatureBatch(batch.rows[order], batch.values[order])


def refuse_oversize(rows: int, columns: int) -> None:
    needed, free = 4 * rows * columns, psutil.virtual_memory().available
    if needed > _WORTH_CHECKING:
        from distributed.system import MEMORY_LIMIT  # A container's or a SLURM job's, if lower.

        free = min(free, MEMORY_LIMIT - psutil.Process().memory_info().rss)
    # The sparse rows that it is made from need room too.
    if needed > 0.6 * free:
        raise SpecError(
            f"{rows:,} rows by {columns:,} columns take {needed / 1e9:,.1f} GB when dense, and "
            f"{free / 1e9:,.1f} GB of memory is free. Use a sparse form (`to_scipy()`, "
            "`to_polars(long=True)`, `--long`), stream with `batches()`, or select less."
        )
