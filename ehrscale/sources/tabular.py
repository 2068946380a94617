"""Tables in files: chosen columns, batch by batch, with the line that each row came from."""

import codecs
import io
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Annotated, Literal

import polars as pl
import pyarrow.parquet as pq
from pydantic import AfterValidator

from ehrscale.errors import DataError
from ehrscale.sources.base import Batch
from ehrscale.sources.columns import Column, locate, require_readable
from ehrscale.sources.delimited import TextFile, find_header, read_delimited
from ehrscale.sources.files import PARQUET, WORKBOOKS, is_packed, opened
from ehrscale.sources.workbooks import sheet_as_csv
from ehrscale.spec import Spec
from ehrscale.threads import read_ahead

_PARQUET_BATCH_ROWS = 1 << 19
# As R, pandas, SQL and spreadsheets write a missing value.
_MISSING_MARKERS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "\\N"]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name).decode(name, "replace")  # Codecs such as hex and idna are not for files.
        return codecs.lookup(name).name
    except (LookupError, UnicodeError):
        raise ValueError(f"unknown encoding '{name}'. Try utf-8, cp1252 or utf-16.") from None


class Spelling(Spec):
    """How a text file spells things. Whatever is left out is taken from the file."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """Such as `utf-8`, `cp1252` or `utf-16`."""
    sheet: str | None = None
    """Of a workbook in which several have cells."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark: `"."` or `","`."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February."""


def read_header(url: str, columns: Sequence[Column], spelling: Spelling) -> list[str]:
    """The file's column names, once the required ones are found among them."""
    if spelling.sheet is not None and not url.lower().endswith(WORKBOOKS):
        raise DataError(f"{url} is no workbook, so `sheet` would have no effect. Remove it.")
    if spelling.encoding and url.lower().endswith(PARQUET + WORKBOOKS):
        raise DataError(f"{url} is no text file, so `encoding` would have no effect. Remove it.")
    if url.lower().endswith(PARQUET):
        with opened(url) as file:
            names = list(pq.read_schema(file).names)
    else:
        names = find_header(_text_file(url, spelling), columns).names
    locate(url, columns, names)
    return names


def _text_file(url: str, spelling: Spelling) -> TextFile:
    if url.lower().endswith(WORKBOOKS):
        return TextFile(url, "utf-8", sheet_as_csv(url, spelling.sheet))
    return TextFile(url, spelling.encoding)


def estimate_rows(url: str) -> int:
    with opened(url) as file:
        if url.lower().endswith(PARQUET):
            return int(pq.read_metadata(file).num_rows)
        # A line of labels has about 30 bytes, and packs to about 5.
        return file.seek(0, io.SEEK_END) // (5 if is_packed(url) else 30)


def read_table(
    url: str, columns: Sequence[Column], spelling: Spelling
) -> Generator[Batch, None, None]:
    """Batches with `file`, `line`, and a column per role that the file has."""
    if not url.lower().endswith(PARQUET):
        batches = read_delimited(_text_file(url, spelling), columns)
        yield from islice(batches, 2)  # A small file is not worth a thread.
        yield from read_ahead(batches)
        return
    with opened(url) as file:
        header = pq.read_schema(file).names
        names = {role: header[position] for role, position in locate(url, columns, header).items()}
        # Few codes repeat many times, and a dictionary spares decoding each.
        dictionaries = [names[c.role] for c in columns if c.option == "code" and c.role in names]
        parquet = pq.ParquetFile(file, read_dictionary=dictionaries, pre_buffer=False)
        line = 1
        for block in parquet.iter_batches(
            _PARQUET_BATCH_ROWS, columns=sorted(set(names.values())), use_threads=False
        ):
            cells = pl.DataFrame({role: pl.Series(block[name]) for role, name in names.items()})
            require_readable(url, columns, cells)
            lines = pl.int_range(line, line + len(cells))
            yield Batch(cells.with_columns(file=pl.lit(url, pl.Categorical), line=lines))
            line += len(cells)


def is_blank(role: str, dtype: pl.DataType) -> pl.Expr:
    """Empty, or marked as missing. The code NA is sodium, and stays."""
    cell = pl.col(role)
    if dtype.is_float():
        return cell.is_null() | cell.is_nan()
    if dtype not in (pl.String, pl.Categorical):
        return cell.is_null()
    return cell.is_null() | ((cell == "") if role == "code" else cell.is_in(_MISSING_MARKERS))
