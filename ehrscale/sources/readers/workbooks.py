"""Excel and ODS workbooks. A sheet is read whole, and its typed cells are kept as they are."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from typing import Any
from xml.etree import ElementTree

import polars as pl
lazy import openpyxl
lazy from python_calamine import CalamineError, CalamineWorkbook

from ehrscale.core.errors import DataError, unknown_name_message
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import mixed, tidy_text
from ehrscale.sources.readers.files import opened, stamp
from ehrscale.sources.readers.headers import LINES_BEFORE_HEADER, Column, best_header, find_columns

_MAX_BYTES = 50_000_000
_MAX_EXACT = 1e15  # A workbook keeps fifteen digits.
_STYLES = "xl/styles.xml"
_BUILTIN_MONTH = 17  # This is the id of Excel's built-in format `mmm-yy`.


def workbook_header(url: str, columns: Sequence[Column], spelling: Spelling) -> list[str]:
    """Read the column names of a workbook's sheet.

    Args:
        url: The workbook.
        columns: Those that are wanted. They help to find a header that lies below a title.
        spelling: Its `sheet` is needed if several sheets have cells.

    Returns:
        The header's cells, with "" for an empty one.
    """
    _, names = _find_header(url, _sheet(url, spelling.sheet, stamp([url])), columns)
    return names


def read_workbook(url: str, columns: Sequence[Column], spelling: Spelling) -> Iterator[RowBatch]:
    """Read some columns of a workbook's sheet.

    Args:
        url: The workbook.
        columns: Those to read.
        spelling: Its `sheet` is needed if several sheets have cells.

    Yields:
        One batch with `file`, `line`, and each column under its `role`. A column with typed
        fractions or dates is `MIXED`, and any other is text.
    """
    sheet = _sheet(url, spelling.sheet, stamp([url]))
    line, names = _find_header(url, sheet, columns)
    body = sheet.slice(line)
    positions = find_columns(url, columns, names)
    cells = {role: _column(body, position) for role, position in positions.items()}
    lines = pl.int_range(line + 1, line + 1 + len(body))
    is_blank = body.select(pl.all_horizontal(pl.col("^text.*$").is_null())).to_series()
    batch = RowBatch(body.select(file=pl.lit(url, pl.Categorical), line=lines, **cells))
    batch.leave_out("blank line", is_blank)
    yield batch


def _find_header(url: str, sheet: pl.DataFrame, columns: Sequence[Column]) -> tuple[int, list[str]]:
    """The header's line, counted from 1, and its cells."""
    rows = sheet.head(LINES_BEFORE_HEADER).select(pl.col("^text.*$").fill_null("")).rows()
    lines = [(line, list(row)) for line, row in enumerate(rows, 1) if any(row)]
    return best_header(url, ((names, (line, names)) for line, names in lines), columns)


def _column(body: pl.DataFrame, position: int) -> pl.Expr:
    text = pl.col(f"text {position}")
    number = pl.col(f"number {position}")
    if body[f"number {position}"].count() or body[f"is_time {position}"].any():
        return mixed(text, number, pl.col(f"is_time {position}"))
    return text


@lru_cache(maxsize=2)
def _sheet(url: str, name: str | None, version: str) -> pl.DataFrame:
    """A sheet, which is cached until the file's `version` changes.

    Its column 0 gives `text 0` for every cell, `number 0` for typed fractions, and `is_time 0`.
    """
    columns = {}
    for position, cells in enumerate(zip(*_rows(url, name), strict=True)):
        # Calamine gives a midnight as a date. In a column of times, it must stay a time.
        has_clocks = any(isinstance(cell, datetime) for cell in cells)
        texts = pl.Series([_text(cell, has_clocks) for cell in cells], dtype=pl.String)
        fractions = [cell if _is_fraction(cell) else None for cell in cells]
        columns[f"text {position}"] = pl.select(
            tidy_text(pl.lit(texts)).replace("", None)
        ).to_series()
        columns[f"number {position}"] = pl.Series(fractions, dtype=pl.Float64)
        columns[f"is_time {position}"] = pl.Series([isinstance(cell, date) for cell in cells])
    return pl.DataFrame(columns)


def _is_fraction(cell: Any) -> bool:
    return isinstance(cell, float) and not cell.is_integer()


def _text(cell: Any, has_clocks: bool) -> str:
    """A typed cell, as a text file would have it."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float):
        return f"{cell:.15g}" if abs(cell) < _MAX_EXACT else f"{cell:.14E}"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(abs(cell).total_seconds()), 60)
        sign = "-" if cell < timedelta(0) else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if has_clocks and type(cell) is date:
        return f"{cell} 00:00:00"
    return str(cell)


def _rows(url: str, name: str | None) -> list[list[Any]]:
    """The cells of the named sheet, or of the only one that has any, as Python values."""
    with opened(url) as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise DataError(
            f"{url} is over {_MAX_BYTES // 10**6} MB, the limit for a workbook. Save it as CSV."
        )
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if name is not None and name not in book.sheet_names:
            raise DataError(f"{url}: {unknown_name_message('sheet', name, book.sheet_names)}")
        titles = [name] if name else book.sheet_names
        sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in titles]
        filled = [sheet for sheet in sheets if sheet.width]
        if len(filled) > 1:
            raise DataError(
                f"{url} has the sheets {', '.join(sheet.name for sheet in filled)}. Name one with "
                "the option `sheet`."
            )
        if not filled:
            return []
        rows = filled[0].to_python(skip_empty_area=False)
    except CalamineError:
        raise DataError(
            f"Cannot read {url} as a workbook. If it is text, give it the ending .csv. "
            "Otherwise save it again, without a password."
        ) from None
    if url.lower().endswith((".xlsx", ".xlsm")):
        _restore_partial_dates(rows, content, filled[0].name)
    return rows


def _restore_partial_dates(rows: list[list[Any]], content: bytes, sheet: str) -> None:
    """Rewrite as `2020-03` the cells that Excel stores as 1 March, and shows without a day.

    Only a cell's format tells them apart, and Calamine gives no formats. openpyxl does, but is ten
    times slower, so it reads the sheet only if the workbook has such a format.
    """
    if not _has_partial_date_format(content):
        return
    cells = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)[sheet]
    cells.reset_dimensions()  # Some programs write a wrong size.
    for row, formatted_row in zip(rows, cells.iter_rows(), strict=False):
        for position, (value, cell) in enumerate(zip(row, formatted_row, strict=False)):
            if type(value) is not date or value.day != 1:
                continue
            period = _period_shown(cell.number_format or "")
            if period == "year" and value.month == 1:
                row[position] = f"{value:%Y}"
            elif period:
                row[position] = f"{value:%Y-%m}"


def _has_partial_date_format(content: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if _STYLES not in archive.namelist():
            return False
        styles = ElementTree.fromstring(archive.read(_STYLES))
    formats = [style.get("formatCode", "") for style in styles.iterfind(".//{*}numFmt")]
    has_builtin = styles.find(f"{{*}}cellXfs/*[@numFmtId='{_BUILTIN_MONTH}']") is not None
    return has_builtin or any(map(_period_shown, formats))


@cache
def _period_shown(number_format: str) -> str | None:
    """`month` or `year` for a format such as `mmm-yy`, which shows no day."""
    fields = set(re.sub(r'\[.*?\]|".*?"|\\.', "", number_format).lower())
    if "y" not in fields or "d" in fields:
        return None
    return "month" if "m" in fields else "year"
