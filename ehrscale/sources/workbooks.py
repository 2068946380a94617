"""Excel workbooks, which are read whole and then treated as the CSV that they would save as."""

from functools import lru_cache

from ehrscale.errors import DataError, unknown
from ehrscale.sources.files import opened, stamp

_MOST_BYTES = 50_000_000


def sheet_as_csv(url: str, sheet: str | None) -> bytes:
    return _converted(url, sheet, stamp([url]))


@lru_cache(maxsize=2)
def _converted(url: str, sheet: str | None, version: str) -> bytes:
    import fastexcel

    with opened(url) as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise DataError(
            f"{url} is over {_MOST_BYTES // 10**6} MB, the limit for a workbook. Save it as CSV."
        )
    try:
        book = fastexcel.read_excel(content)
        if sheet is not None and sheet not in book.sheet_names:
            raise DataError(f"{url}: {unknown('sheet', sheet, book.sheet_names)}")
        sheets = [
            book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            for name in ([sheet] if sheet else book.sheet_names)
        ]
        filled = [each for each in sheets if each.width]
        if len(filled) > 1:
            raise DataError(
                f"{url} has the sheets {', '.join(each.name for each in filled)}. Name one with "
                "the option `sheet`."
            )
        return filled[0].to_polars().write_csv(include_header=False).encode() if filled else b""
    except fastexcel.FastExcelError:
        raise DataError(
            f"Cannot read {url} as a workbook. Save it again without a password, or as CSV."
        ) from None
