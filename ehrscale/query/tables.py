"""Tables and columns that a caller holds in memory, in whatever library."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.errors import SpecError


def as_frame(table: Any) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return table if isinstance(table, pl.DataFrame) else table.collect()
    if isinstance(table, pa.Table):
        return pl.DataFrame(table)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        table = {name: [row.get(name) for row in table] for name in names}
    if not hasattr(table, "items"):  # A mapping of columns, or pandas.
        raise SpecError("Give a Polars, pandas or Arrow table, a list of dicts or a dict of lists.")
    columns = [as_series(values).alias(str(name)) for name, values in table.items()]
    if len({len(column) for column in columns}) > 1:
        raise SpecError("The table's columns differ in length.")
    return pl.DataFrame(columns)


def as_series(values: Any) -> pl.Series:
    """A value or several. Mixed types become text, which is then read as a file's would be."""
    if isinstance(values, pl.Series):
        return values
    if getattr(values, "ndim", 0) == 1 and str(values.dtype) != "object":
        return pl.Series(values)
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    cells = [_plain(value) for value in values]
    if len({type(cell) for cell in cells} - {type(None)}) > 1:
        return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return pl.Series(cells)


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] != "D":
        value = value.astype("datetime64[us]")
    value = value.item() if isinstance(value, np.generic) else value
    # NaN and NaT differ from themselves, and pandas' NA will not say.
    return None if (value != value) is not False else value
