"""Parquet files, with the types that Spark, Hive and databases write."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrscale.core.errors import DataError
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.readers.files import opened
from ehrscale.sources.readers.headers import Column, find_columns, require_readable

_BATCH_ROWS = 1 << 19
_MAX_DIGITS = 38  # Polars' decimals hold no more.


def parquet_header(url: str) -> list[str]:
    """Read the column names from a Parquet file's footer.

    Args:
        url: The file.

    Returns:
        The names, in the file's order.
    """
    with opened(url) as file:
        return list(pq.read_schema(file).names)


def count_rows(url: str) -> int:
    """Read the number of rows from a Parquet file's footer.

    Args:
        url: The file.

    Returns:
        The count over all its row groups.
    """
    with opened(url) as file:
        return int(pq.read_metadata(file).num_rows)


def read_parquet(url: str, columns: Sequence[Column]) -> Iterator[RowBatch]:
    """Read some columns of a Parquet file, in the types that it gives them.

    Args:
        url: The file.
        columns: Those to read.

    Yields:
        Batches with `file`, each column under its `role`, and as `line` the row's number from 1.
    """
    with opened(url) as file:
        schema = pq.read_schema(file)
        positions = find_columns(url, columns, schema.names)
        fields = {role: schema[position] for role, position in positions.items()}
        # Few codes repeat many times, and a dictionary spares decoding each.
        code_roles = [column.role for column in columns if column.option == "code"]
        codes = [fields[role] for role in code_roles if role in fields]
        parquet = pq.ParquetFile(
            file,
            read_dictionary=[code.name for code in codes if not pa.types.is_nested(code.type)],
            pre_buffer=False,
            # Spark's times would be read as nanoseconds, in which 9999 wraps round to 1816.
            coerce_int96_timestamp_unit="us",
        )
        names = sorted({field.name for field in fields.values()})
        line = 1
        batches = parquet.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
        for block in _gathered(batches):
            cells = pl.DataFrame(
                {
                    role: _series(url, field.name, block[field.name])
                    for role, field in fields.items()
                },
                height=len(block),
            )
            require_readable(url, columns, cells)
            lines = pl.int_range(line, line + len(block))
            yield RowBatch(cells.with_columns(file=pl.lit(url, pl.Categorical), line=lines))
            line += len(block)


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A dictionary ends a batch with each row group, and each batch has a fixed cost later on."""
    waiting = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= _BATCH_ROWS:
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting = []
    if waiting:
        yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()


def _series(url: str, name: str, cells: pa.Array) -> pl.Series:
    """A column in a type that Polars has."""
    kind = cells.type
    if pa.types.is_dictionary(kind) and not pa.types.is_string(kind.value_type):
        return _series(url, name, cells.dictionary_decode())
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise DataError(f"{url}: column '{name}' holds {kind}. Save it as text, one to a row.")
    if pa.types.is_decimal256(kind):
        is_short = kind.precision <= _MAX_DIGITS or not kind.scale
        cells = cells.cast(pa.decimal128(_MAX_DIGITS, kind.scale) if is_short else pa.float64())
    elif pa.types.is_timestamp(kind) and (kind.tz or "").startswith(("+", "-")):
        cells = cells.cast(pa.string())  # Polars knows zones only by their names.
    elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        with suppress(pa.ArrowInvalid):  # Impala and old Hive do not mark their text as such.
            cells = cells.cast(pa.string())
    elif pa.types.is_float16(kind):
        cells = cells.cast(pa.float32())
    try:
        return pl.Series(cells)
    except pl.exceptions.PolarsError:
        raise DataError(f"{url}: column '{name}' holds {kind}. Save it as text.") from None
