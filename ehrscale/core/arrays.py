"""Between Arrow and NumPy. Arrow's own conversions import pandas, which outlasts a small job."""

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.kernels.jit import Array


def filled(column: pa.Array | pa.ChunkedArray | pl.Series, fill: float) -> Array:
    """Numbers or times as a NumPy array, which may be read-only, with `fill` for null."""
    series = column if isinstance(column, pl.Series) else pl.Series(column)
    if not series.has_nulls():
        numbers = series.to_numpy()
    else:
        numbers = series.to_physical().fill_null(fill).to_numpy()
    return numbers.view(np.int64) if numbers.dtype.kind == "M" else numbers


def borrowed(numbers: Array) -> pa.Array:
    dtype = pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(dtype, len(numbers), [None, pa.py_buffer(numbers)])
