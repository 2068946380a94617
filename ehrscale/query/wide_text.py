"""Very wide rows as CSV or JSON, with no table between.

A table takes some 2 kB for each column, however few rows it has. Here each row's values are one
long column instead, which Polars spells as it would spell the table's.
"""

import io
import json
from collections.abc import Iterable, Iterator
from typing import IO

import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.query import conversion
from ehrscale.query.export import write_csv, write_json
from ehrscale.store.matrix import FeatureBatch

_VERY_MANY_COLUMNS = 20_000

# One row's own columns, such as its subject, and its features as a matrix of one row.
type WideRow = tuple[pl.DataFrame, Array]


def is_very_wide(columns: pl.DataFrame) -> bool:
    """Tell whether rows are better written with no table between.

    Args:
        columns: Their table of columns.

    Returns:
        True from 20,000 columns on.
    """
    return len(columns) >= _VERY_MANY_COLUMNS


def wide_rows(batches: Iterable[FeatureBatch], columns: pl.DataFrame) -> Iterator[WideRow]:
    """Make batches dense, a row at a time.

    Args:
        batches: At least one.
        columns: Their table of columns.

    Yields:
        Each row. An empty batch gives one whose own columns are an empty table.
    """
    for batch in map(conversion.by_subject, batches):
        for row in range(max(len(batch.rows), 1)):
            yield batch.rows[row : row + 1], conversion.dense(batch.values[row : row + 1], columns)


def write_wide_csv(names: pl.Series, rows: Iterable[WideRow], file: IO[bytes]) -> int:
    """Write what `write_csv` would write of the wide table.

    Args:
        names: Those of the features.
        rows: At least one. Where there is none to write, its own columns are an empty table.
        file: Where to write.

    Returns:
        The number of rows written.
    """
    count = 0
    for own, values in rows:
        header = _csv_of(own.clear())
        if not count:
            file.write(header[:-1] + _cells_after_commas(names) + b"\n")
        if len(own):
            cells = _cells_after_commas(pl.Series(values[0], nan_to_null=True))
            file.write(_csv_of(own)[len(header) : -1] + cells + b"\n")
            count += 1
    return count


def write_wide_json(names: pl.Series, rows: Iterable[WideRow], file: IO[bytes]) -> int:
    """Write the same objects as `write_json` would write of the wide table.

    Args:
        names: Those of the features.
        rows: As for `write_wide_csv`.
        file: Where to write.

    Returns:
        The number of rows written.
    """
    labels = pl.Series([f",{json.dumps(name)}:" for name in names])
    count = 0
    file.write(b"[")
    for own, values in rows:
        if not len(own):
            continue
        start = io.BytesIO()
        write_json([own], start)
        numbers = pl.Series(values[0], nan_to_null=True).cast(pl.String).fill_null("null")
        file.write(b",\n" if count else b"")
        file.write(start.getvalue().removeprefix(b"[").removesuffix(b"}]\n"))
        file.write(f"{(labels + numbers).str.join('').item()}}}".encode())
        count += 1
    file.write(b"]\n")
    return count


def _csv_of(table: pl.DataFrame) -> bytes:
    text = io.BytesIO()
    write_csv([table], text)
    return text.getvalue()


def _cells_after_commas(cells: pl.Series) -> bytes:
    # The empty first column gives each cell its comma.
    table = pl.DataFrame({"empty": pl.Series(dtype=pl.Null).clear(len(cells)), "cell": cells})
    return table.write_csv(include_header=False, line_terminator="").encode()


WIDE_WRITERS = {".csv": write_wide_csv, ".json": write_wide_json}
