"""Tables and columns that a caller holds in memory, in whatever library."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.errors import SpecError


def as_frame(table: Any) -> pl.DataFrame:
    """Convert a caller's table to Polars.

    Args:
        table: A Polars, pandas or Arrow table, a list of dicts, or a dict of lists.

    Returns:
        The same columns. A key that some dicts of a list lack is null in those rows.

    Raises:
        SpecError: If it is none of those, or its columns differ in length.
    """
    if isinstance(table, pl.DataFrame):
        return table
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if isinstance(table, pa.Table):
        return pl.DataFrame(table)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        table = {name: [row.get(name) for row in table] for name in names}
    if not hasattr(table, "items"):  # Both a dict of columns and a pandas table have it.
        raise SpecError("Give a Polars, pandas or Arrow table, a list of dicts or a dict of lists.")
    columns = [as_series(values).alias(str(name)) for name, values in table.items()]
    if len({len(column) for column in columns}) > 1:
        raise SpecError("The table's columns differ in length.")
    return pl.DataFrame(columns)


def as_series(values: Any) -> pl.Series:
    """Convert a caller's values to Polars.

    Args:
        values: One value, or any series, array or iterable of them.

    Returns:
        A series. Values of mixed types all become text, which is later read as a file's would be.
    """
    if isinstance(values, pl.Series):
        return values
    if getattr(values, "ndim", 0) == 1 and str(values.dtype) != "object":
        return pl.Series(values)
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    cells = [_as_python(value) for value in values]
    types = {type(cell) for cell in cells if cell is not None}
    if len(types) > 1:
        return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return pl.Series(cells)


def _as_python(value: Any) -> Any:
    """A NumPy scalar as a built-in one, and every library's missing value as None."""
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] != "D":
        value = value.astype("datetime64[us]")  # In nanoseconds, `item` would give an integer.
    if isinstance(value, np.generic):
        value = value.item()
    # NaN and NaT differ from themselves. For pandas' NA, the comparison is NA and not False.
    is_missing = (value != value) is not False
    return None if is_missing else value
