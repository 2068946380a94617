"""Tables in files: chosen columns, batch by batch, with the line that each row came from."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import polars as pl
import pyarrow.parquet as pq
from pydantic import AfterValidator

from ehrscale.errors import DataError
from ehrscale.sources.base import Batch
from ehrscale.sources.columns import Column, locate
from ehrscale.sources.delimited import find_header, read_delimited
from ehrscale.sources.files import PARQUET, opened
from ehrscale.spec import Spec

_PARQUET_BATCH_ROWS = 1 << 19


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"unknown encoding '{name}'. Try utf-8, cp1252 or utf-16.") from None


class Spelling(Spec):
    """How a text file spells things. Whatever is left out is taken from the file."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None


class ColumnNames(Spelling):
    """A spec whose fields name a file's columns."""

    def columns(self, required: Sequence[str], optional: Sequence[str]) -> tuple[Column, ...]:
        """An optional column becomes required when the user names it."""
        return tuple(
            Column(role, name, role in required or role in self.model_fields_set)
            for role in (*required, *optional)
            if (name := getattr(self, role)) is not None
        )

    @property
    def spelling(self) -> Spelling:
        return Spelling(**{name: getattr(self, name) for name in Spelling.model_fields})


def read_header(url: str, columns: Sequence[Column], encoding: str) -> list[str]:
    """The file's column names, once the required ones are found among them."""
    if url.lower().endswith((".xls", ".xlsx", ".zip")):
        raise DataError(f"{url} is a workbook or an archive. Save its table as CSV or Parquet.")
    if url.lower().endswith(PARQUET):
        with opened(url) as file:
            names = list(pq.read_schema(file).names)
    else:
        names = find_header(url, columns, encoding).names
    locate(url, columns, names)
    return names


def read_table(url: str, columns: Sequence[Column], encoding: str) -> Iterator[Batch]:
    """Batches with `file`, `line`, and a column per role that the file has."""
    if not url.lower().endswith(PARQUET):
        yield from read_delimited(url, columns, encoding)
        return
    with opened(url) as file:
        header = pq.read_schema(file).names
        names = {role: header[position] for role, position in locate(url, columns, header).items()}
        # Few codes repeat many times, and a dictionary spares decoding each.
        dictionaries = [names["code"]] if "code" in names else []
        parquet = pq.ParquetFile(file, read_dictionary=dictionaries, pre_buffer=False)
        line = 1
        for block in parquet.iter_batches(
            _PARQUET_BATCH_ROWS, columns=sorted(set(names.values())), use_threads=False
        ):
            cells = pl.DataFrame({role: pl.Series(block[name]) for role, name in names.items()})
            for role, dtype in cells.schema.items():
                if dtype.is_nested():
                    raise DataError(f"{url}: column '{names[role]}' holds {dtype}, not one value.")
            lines = pl.int_range(line, line + len(cells))
            yield Batch(cells.with_columns(file=pl.lit(url, pl.Categorical), line=lines))
            line += len(cells)


def is_blank(column: str, dtype: pl.DataType) -> pl.Expr:
    cell = pl.col(column)
    if dtype.is_float():
        return cell.is_null() | cell.is_nan()
    return cell.is_null() | (cell == "") if dtype in (pl.String, pl.Categorical) else cell.is_null()
