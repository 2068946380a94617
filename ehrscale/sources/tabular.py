"""Tables in files: chosen columns, batch by batch, with the line that each row came from."""

import codecs
import io
import re
from collections.abc import Generator, Mapping, Sequence
from typing import Annotated, Literal

import polars as pl
import pyarrow.parquet as pq
from pydantic import AfterValidator

from ehrscale.errors import DataError
from ehrscale.sources.base import Batch
from ehrscale.sources.columns import Column, find_lookalikes, locate
from ehrscale.sources.delimited import find_header, read_delimited
from ehrscale.sources.files import PARQUET, is_packed, opened
from ehrscale.spec import Spec

_PARQUET_BATCH_ROWS = 1 << 19
_TIMES = ("time", "known_time", "stay_start")
# As R, pandas, SQL and spreadsheets write a missing value.
_MISSING_MARKERS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "\\N"]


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

    def check_header(
        self, url: str, columns: Sequence[Column], lookalikes: Mapping[str, re.Pattern[str]]
    ) -> list[str]:
        """The file's header, unless it has an unread column that looks like an absent one."""
        header = read_header(url, columns, self.encoding)
        for column, similar in find_lookalikes(url, columns, header, lookalikes):
            if (role := column.role) not in self.model_fields_set:
                raise DataError(
                    f"{url} has no column '{column.name}', but it has '{similar}'. "
                    f"Set `{role}: {similar}` to use it, or `{role}: null` to go without."
                )
        return header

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


def estimate_rows(url: str) -> int:
    with opened(url) as file:
        if url.lower().endswith(PARQUET):
            return int(pq.read_metadata(file).num_rows)
        # A line of labels has about 30 bytes, and packs to about 5.
        return file.seek(0, io.SEEK_END) // (5 if is_packed(url) else 30)


def read_table(url: str, columns: Sequence[Column], encoding: str) -> Generator[Batch, None, None]:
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
                if (
                    dtype.is_nested()
                    or dtype == pl.Binary
                    or (dtype == pl.Duration and role not in _TIMES)
                ):
                    raise DataError(
                        f"{url}: column '{names[role]}' holds {dtype}. Save it as text."
                    )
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
