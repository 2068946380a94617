"""Tables in files: chosen columns, batch by batch, with the line that each row came from."""

import io
from collections.abc import Iterator, Sequence

from ehrscale.core.errors import DataError
from ehrscale.core.threads import read_ahead
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import COMPRESSIONS, is_parquet, is_workbook, other_format
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import trimmed
from ehrscale.sources.readers.delimited import find_header, read_delimited
from ehrscale.sources.readers.files import opened
from ehrscale.sources.readers.headers import Column, find_columns
from ehrscale.sources.readers.parquet import count_rows, parquet_header, read_parquet
from ehrscale.sources.readers.workbooks import read_workbook, workbook_header


def read_header(url: str, columns: Sequence[Column], spelling: Spelling) -> list[str]:
    """Read the column names of a file of any format.

    Args:
        url: The file.
        columns: Those that are wanted. They help to find a header that lies below a title.
        spelling: The table's options for encoding, quoting and sheet.

    Returns:
        All its names, as it spells them.

    Raises:
        DataError: If its format is not read, or it lacks a required column.
    """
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
    find_columns(url, columns, names)
    return names


def read_table(
    url: str, columns: Sequence[Column], spelling: Spelling, *, verbatim: bool = False
) -> Iterator[RowBatch]:
    """Read some columns of a file of any format.

    Args:
        url: The file.
        columns: Those to read. An optional one that the file lacks is passed over.
        spelling: The table's options for encoding, quoting and sheet.
        verbatim: Whether Parquet's text stays as it is. Otherwise, text is trimmed, and is null
            if nothing is left.

    Yields:
        Batches with `file`, `line`, and each column under its `role`.
    """
    if is_parquet(url):
        for batch in read_parquet(url, columns):
            if not verbatim:
                batch.rows = trimmed(batch.rows)
            yield batch
    elif is_workbook(url):
        yield from read_workbook(url, columns, spelling)
    else:
        yield from read_ahead(read_delimited(url, columns, spelling))


def estimate_rows(url: str) -> int:
    """Estimate the rows of a file of labels, without reading them.

    Args:
        url: The file.

    Returns:
        The exact count for Parquet, and otherwise a guess from its size.
    """
    if is_parquet(url):
        return count_rows(url)
    with opened(url) as file:
        size = file.seek(0, io.SEEK_END)
    # A line of labels has about 30 bytes, and packs to about 5.
    bytes_per_row = 5 if url.lower().endswith(COMPRESSIONS) else 30
    return size // bytes_per_row
