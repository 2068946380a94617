"""Tables in files: chosen columns, batch by batch, with the line that each row came from."""

import io
from collections.abc import Iterator, Sequence

from ehrscale.core.errors import DataError
from ehrscale.core.threads import read_ahead
from ehrscale.sources.base import RowBatch
from ehrscale.sources.endings import COMPRESSIONS, is_parquet, is_workbook, other_format
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import trimmed
from ehrscale.sources.readers.delimited import find_header, read_delimited
from ehrscale.sources.readers.files import opened
from ehrscale.sources.readers.headers import Column, locate
from ehrscale.sources.readers.parquet import count_rows, parquet_header, read_parquet
from ehrscale.sources.readers.workbooks import read_workbook, workbook_header


def read_header(url: str, columns: Sequence[Column], spelling: Spelling) -> list[str]:
    """The file's column names, once the required ones are found among them."""
    if kind := other_format(url):
        raise DataError(
            f"{url} is {kind}, which is not read. Unpack it, or save its table as CSV or Parquet."
        )
    if is_parquet(url):
        names = parquet_header(url)
    elif is_workbook(url):
        names = workbook_header(url, columns, spelling)
    else:
        names = find_header(url, columns, spelling).names
    locate(url, columns, names)
    return names


def read_table(
    url: str, columns: Sequence[Column], spelling: Spelling, *, verbatim: bool = False
) -> Iterator[RowBatch]:
    """Batches with `file`, `line`, and a column per role that the file has.

    Text is trimmed, and null if nothing is left. With `verbatim`, typed text stays as it is.
    """
    if is_parquet(url):
        for batch in read_parquet(url, columns):
            batch.rows = batch.rows if verbatim else trimmed(batch.rows)
            yield batch
    elif is_workbook(url):
        yield from read_workbook(url, columns, spelling)
    else:
        yield from read_ahead(read_delimited(url, columns, spelling))


def estimate_rows(url: str) -> int:
    if is_parquet(url):
        return count_rows(url)
    with opened(url) as file:
        # A line of labels has about 30 bytes, and packs to about 5.
        return file.seek(0, io.SEEK_END) // (5 if url.lower().endswith(COMPRESSIONS) else 30)
