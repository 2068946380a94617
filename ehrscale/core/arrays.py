"""Conversions between Arrow and NumPy.

Arrow's own conversions import pandas, which takes longer than a small job does.
"""

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.kernels.jit import Array


def to_numpy_filled(column: pa.Array | pa.ChunkedArray | pl.Series, fill: float) -> Array:
    """Convert a column of numbers or times to NumPy.

    Args:
        column: It is not copied if it has one chunk and no nulls.
        fill: The value that replaces nulls.

    Returns:
        An array that may be read-only. Times are int64, in the column's unit.
    """
    series = column if isinstance(column, pl.Series) else pl.Series(column)
    if series.n_chunks() == 1:
        return _filled(series, fill)
    # Chunk by chunk, the filled copy stays in the processor's cache.
    numbers = np.empty(len(series), _filled(series.clear(), fill).dtype)
    start = 0
    for chunk in series.get_chunks():
        numbers[start : start + len(chunk)] = _filled(chunk, fill)
        start += len(chunk)
    return numbers


def _filled(chunk: pl.Series, fill: float) -> Array:
    numbers = (chunk.to_physical().fill_null(fill) if chunk.has_nulls() else chunk).to_numpy()
    return numbers.view(np.int64) if numbers.dtype.kind == "M" else numbers


def arrow_view(numbers: Array) -> pa.Array:
    """Wrap a NumPy array as an Arrow array, without copying it.

    Args:
        numbers: Contiguous integers or floats, in one dimension.

    Returns:
        An array with no nulls that shares their memory.
    """
    dtype = pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(dtype, len(numbers), [None, pa.py_buffer(numbers)])


def read_only(numbers: Array) -> Array:
    """View an array as read-only. Numba compiles a kernel again for each mix of the two sorts.

    Args:
        numbers: Any array. It stays as it is.

    Returns:
        A view that shares its memory.
    """
    view = numbers.view()
    view.setflags(write=False)
    return view


def numpy_view(numbers: pa.ChunkedArray | pa.Array) -> Array:
    """Wrap an Arrow array as a NumPy array. Only one of several chunks is copied.

    Args:
        numbers: Integers or floats, with no nulls.

    Returns:
        A read-only array.
    """
    if isinstance(numbers, pa.ChunkedArray):
        numbers = numbers.chunk(0) if numbers.num_chunks == 1 else numbers.combine_chunks()
    return read_only(np.from_dlpack(numbers))


def integers(rows: pl.DataFrame, name: str) -> Array:
    """Take a column in the one form that the cohorts' kernels are compiled for.

    Args:
        rows: Any table.
        name: A column of integers, with no nulls.

    Returns:
        A writable array of int64.
    """
    return rows[name].cast(pl.Int64).to_numpy(writable=True)
