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

from ehrscale.core.errors import DataError, unknown
from ehrscale.sources.base import RowBatch
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import mixed, tidy_text
from ehrscale.sources.readers.files import opened, stamp
from ehrscale.sources.readers.headers import LINES_BEFORE_HEADER, Column, best_header, locate

_MOST_BYTES = 50_000_000
_MOST_EXACT = 1e15  # A workbook keeps fifteen digits.
_STYLES = "xl/styles.xml"
_BUILTIN_MONTH = 17  # The number of the format `mmm-yy`.


def workbook_header(url: str, columns: Sequence[Column], spelling: Spelling) -> list[str]:
    return _find_header(url, _sheet(url, spelling.sheet, stamp([url])), columns)[1]


def read_workbook(url: str, columns: Sequence[Column], spelling: Spelling) -> Iterator[RowBatch]:
    sheet = _sheet(url, spelling.sheet, stamp([url]))
    line, names = _find_header(url, sheet, columns)
    body = sheet.slice(line)
    cells = {role: _column(body, place) for role, place in locate(url, columns, names).items()}
    lines = pl.int_range(line + 1, line + 1 + len(body))
    is_blank = body.select(pl.all_horizontal(pl.col("^text.*$").is_null())).to_series()
    batch = RowBatch(body.select(file=pl.lit(url, pl.Categorical), line=lines, **cells))
    batch.leave_out("blank line", is_blank)
    yield batch


def _find_header(url: str, sheet: pl.DataFrame, columns: Sequence[Column]) -> tuple[int, list[str]]:
    rows = sheet.head(LINES_BEFORE_HEADER).select(pl.col("^text.*$").fill_null("")).rows()
    lines = [(line, list(row)) for line, row in enumerate(rows, 1) if any(row)]
    return best_header(url, ((names, (line, names)) for line, names in lines), columns)


def _column(body: pl.DataFrame, place: int) -> pl.Expr:
    text, number = pl.col(f"text {place}"), pl.col(f"number {place}")
    if body[f"number {place}"].count() or body[f"is_time {place}"].any():
        return mixed(text, number, pl.col(f"is_time {place}"))
    return text


@lru_cache(maxsize=2)
def _sheet(url: str, name: str | None, version: str) -> pl.DataFrame:
    """By column, every cell's `text`, whether it `is_time`, and a true fraction's `number`."""
    columns = {}
    for place, cells in enumerate(zip(*_rows(url, name), strict=True)):
        # A true midnight comes as a date, and is a time among other times.
        has_clocks = any(isinstance(cell, datetime) for cell in cells)
        texts = pl.Series([_text(cell, has_clocks) for cell in cells], dtype=pl.String)
        fractions = [c if isinstance(c, float) and not c.is_integer() else None for c in cells]
        columns[f"text {place}"] = pl.select(tidy_text(pl.lit(texts)).replace("", None)).to_series()
        columns[f"number {place}"] = pl.Series(fractions, dtype=pl.Float64)
        columns[f"is_time {place}"] = pl.Series([isinstance(cell, date) for cell in cells])
    return pl.DataFrame(columns)


def _text(cell: Any, has_clocks: bool) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float):
        return f"{cell:.15g}" if abs(cell) < _MOST_EXACT else f"{cell:.14E}"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(abs(cell).total_seconds()), 60)
        sign = "-" if cell < timedelta(0) else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if has_clocks and type(cell) is date:
        return f"{cell} 00:00:00"
    return str(cell)


def _rows(url: str, name: str | None) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook

    with opened(url) as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise DataError(
            f"{url} is over {_MOST_BYTES // 10**6} MB, the limit for a workbook. Save it as CSV."
        )
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if name is not None and name not in book.sheet_names:
            raise DataError(f"{url}: {unknown('sheet', name, book.sheet_names)}")
        sheets = [
            book.get_sheet_by_name(each, load_merged_cells=False)
            for each in ([name] if name else book.sheet_names)
        ]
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
    """Excel stores a typed `2020-03` as 1 March, and only the cell's format shows no day.

    Calamine gives no formats. openpyxl does, but is ten times slower, so it reads the sheet only
    if the workbook has such a format.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if _STYLES not in archive.namelist():
            return
        styles = ElementTree.fromstring(archive.read(_STYLES))
    formats = [style.get("formatCode", "") for style in styles.iterfind(".//{*}numFmt")]
    has_builtin = styles.find(f"{{*}}cellXfs/*[@numFmtId='{_BUILTIN_MONTH}']") is not None
    if not (has_builtin or any(map(_period_shown, formats))):
        return
    import openpyxl

    cells = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)[sheet]
    cells.reset_dimensions()  # Some programs write a wrong size.
    for row, formatted_row in zip(rows, cells.iter_rows(), strict=False):
        for place, (value, cell) in enumerate(zip(row, formatted_row, strict=False)):
            is_first_of_month = type(value) is date and value.day == 1
            if is_first_of_month and (period := _period_shown(cell.number_format or "")):
                is_year = period == "year" and value.month == 1
                row[place] = f"{value:%Y}" if is_year else f"{value:%Y-%m}"


@cache
def _period_shown(number_format: str) -> str | None:
    """`month` or `year` for a format such as `mmm-yy`, which shows no day."""
    fields = set(re.sub(r'\[.*?\]|".*?"|\\.', "", number_format).lower())
    if "y" not in fields or "d" in fields:
        return None
    return "month" if "m" in fields else "year"
