"""CSV and its kin, streamed as text. Type inference would turn `007` into 7."""

import csv
import io
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from ehrscale.core.errors import DataError
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import tidy_text
from ehrscale.sources.readers.files import encoding_of, opened
from ehrscale.sources.readers.headers import LINES_BEFORE_HEADER, Column, best_header, find_columns

_SEPARATORS = ",;\t|"
# OHDSI's vocabularies come with no quoting, and some of their names start with a quote.
_ATHENA_HEADER = re.compile(r"concept_id\tconcept_(synonym_)?name\t", re.IGNORECASE)
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class Header:
    """A text file's header, and what is needed to read the lines below it.

    Attributes:
        names: The column names, as written.
        separator: The character between cells.
        line: The header's line, counted from 1.
        encoding: The given or detected encoding.
        quoting: Whether a `"` at the start of a cell opens a quotation.
        is_underlined: Whether a line of dashes follows.
    """

    names: list[str]
    separator: str
    line: int
    encoding: str
    quoting: bool
    is_underlined: bool = False


def find_header(url: str, columns: Sequence[Column], spelling: Spelling) -> Header:
    """Find the line and the separator that give the most of the wanted names.

    The names decide, where a sniffer would have to guess: on `id;Wert, roh`, Python's takes
    the comma and CleverCSV takes none.

    Args:
        url: A text file, which may be compressed.
        columns: Those that are wanted.
        spelling: Its `encoding` and `quoting` are used if set, and are otherwise detected.

    Returns:
        The best header among the file's first lines.
    """
    with opened(url, unpack=True) as file:
        head = file.read(_HEAD_BYTES)
    if len(head) == _HEAD_BYTES and b"\0" not in head:
        # Cut at the end of a line, so that UTF-8 does not end within a character.
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"), 0)]
        if not head:
            raise DataError(f"{url} has a first line of over {_HEAD_BYTES >> 20} MiB, the limit.")
    encoding = spelling.encoding or encoding_of(head)

    def candidates() -> Iterator[tuple[list[str], Header]]:
        text = io.TextIOWrapper(io.BytesIO(head), encoding)
        for number, line in enumerate(islice(text, LINES_BEFORE_HEADER), 1):
            line = line.lstrip("\ufeff")
            if "\0" in line and number == 1:
                raise UnicodeError  # The file is binary, or the encoding is wrong.
            if not line.strip():
                continue
            quoting = spelling.quoting
            if quoting is None:
                quoting = not _ATHENA_HEADER.match(line)
            for separator in _SEPARATORS:
                names = next(csv.reader([line], delimiter=separator))
                yield names, Header(names, separator, number, encoding, quoting)

    with _decoding(url, encoding):
        header = best_header(url, candidates(), columns)
        below = next(islice(io.TextIOWrapper(io.BytesIO(head), encoding), header.line, None), "")
    return replace(header, is_underlined=is_underline(below, header.separator))


def read_delimited(url: str, columns: Sequence[Column], spelling: Spelling) -> Generator[RowBatch]:
    """Stream some columns of a text file.

    Args:
        url: The file, which may be compressed.
        columns: Those to read.
        spelling: As for `find_header`.

    Yields:
        Batches with `file`, `line`, and each column as text under its `role`. An empty cell is
        null. A line with too many or too few cells is set aside.
    """
    header = find_header(url, columns, spelling)
    yield from read_lines(url, opened(url, unpack=True), header, columns, spelling)


def read_lines(
    url: str,
    text: AbstractContextManager[IO[bytes]],
    header: Header,
    columns: Sequence[Column],
    spelling: Spelling,
) -> Generator[RowBatch]:
    """Stream some columns of a text whose header has been found.

    Args:
        url: What rows and messages call it.
        text: Opens it, at its start.
        header: From `find_header`.
        columns: Those to read.
        spelling: As for `find_header`.

    Yields:
        Batches, as `read_delimited` gives them.
    """
    positions = find_columns(url, columns, header.names)
    used = set(positions.values())
    names_by_role = {role: header.names[position] for role, position in positions.items()}
    is_guessed_encoding = not (spelling.encoding or header.encoding.startswith("utf"))
    uneven = _UnevenLines(url, header)
    with (
        _decoding(url, header.encoding),
        text as file,
        closing(_open_blocks(file, header, used, uneven)) as blocks,
    ):
        parsed = 0
        for block in blocks:
            cells = _tidy_cells(url, header, block, uneven.lines_of(parsed, len(block)), used)
            parsed += len(block)
            batch = _with_roles(url, cells.filter(pl.col("line") > header.line), positions)
            batch.separator = header.separator
            _leave_out_headers(batch, names_by_role)
            if header.is_underlined:
                batch.leave_out("line of dashes", pl.col("line") == header.line + 1)
            uneven.account_in(batch)
            if is_guessed_encoding:
                batch.encodings.add(header.encoding)
            yield batch


def _open_blocks(
    file: IO[bytes], header: Header, used: set[int], uneven: _UnevenLines
) -> pyarrow.csv.CSVStreamingReader:
    """Arrow's reader, from the header's line on. Columns are named by their positions."""
    # Unused columns stay bytes, which Arrow need not check for valid UTF-8.
    types = {str(i): pa.string() if i in used else pa.binary() for i in range(len(header.names))}
    return pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            use_threads=False,  # Arrow numbers the uneven lines only when it has one thread.
            block_size=_BLOCK_BYTES,
            column_names=list(types),
            skip_rows=header.line - 1,
            encoding=header.encoding,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.separator,
            quote_char='"' if header.quoting else False,
            newlines_in_values=header.quoting,
            ignore_empty_lines=False,
            invalid_row_handler=uneven.note,
        ),
        pyarrow.csv.ConvertOptions(column_types=types),
    )


def _tidy_cells(
    url: str, header: Header, block: pa.RecordBatch, lines: pl.Series, used: set[int]
) -> pl.DataFrame:
    """A block with `line` as its last column, checked for stray quotes and with its text tidied."""
    cells = pl.DataFrame(block).with_columns(line=lines)
    for position in range(len(header.names)):
        name = str(position)
        # A column's least byte shows whether it has line breaks, spaces or, as negative numbers,
        # bytes beyond ASCII. That is far quicker than looking at each cell.
        content = np.frombuffer(block[name].buffers()[2] or b"", np.int8)
        least = content.min(initial=127)
        if least <= ord("\n") and ord("\n") in content:
            _refuse_open_quotes(url, header, cells["line"], cells[name], position)
        if least <= ord(" ") and position in used:
            cells = cells.with_columns(tidy_text(pl.col(name), is_ascii=bool(least >= 0)))
    return cells


def _with_roles(url: str, cells: pl.DataFrame, positions: dict[str, int]) -> RowBatch:
    """Keep the wanted columns under their roles, and leave out blank lines."""
    roles = {role: pl.when(pl.col(str(i)) != "").then(str(i)) for role, i in positions.items()}
    batch = RowBatch(cells.with_columns(**roles, file=pl.lit(url, pl.Categorical)))
    if all(batch.rows[role].has_nulls() for role in roles):
        others = [name for name in cells.columns[:-1] if int(name) not in positions.values()]
        blank = [pl.col(role).is_null() for role in roles]
        blank += [pl.col(name).cast(pl.Binary).is_in([b"", b" "]) for name in others]
        batch.leave_out("blank line", pl.all_horizontal(blank))
    batch.rows = batch.rows.select("file", "line", *roles)
    return batch


def _leave_out_headers(batch: RowBatch, names: dict[str, str]) -> None:
    """Files that were joined end to end repeat their header."""
    tests = [pl.col(role) == name.strip() for role, name in names.items()]
    if len(tests) > 1 and batch.rows.select(tests[0].any()).item():
        batch.leave_out("repeated header", pl.all_horizontal(tests))


def is_underline(line: str, separator: str) -> bool:
    """Recognise the line of dashes that sqlcmd draws below the header.

    Args:
        line: The one that follows the header.
        separator: That of its cells.

    Returns:
        Whether every cell has only dashes.
    """
    return all(re.fullmatch("-+", cell.strip()) for cell in line.split(separator))


class _UnevenLines:
    """The lines that Arrow skips because they have more or fewer cells than the header."""

    def __init__(self, url: str, header: Header) -> None:
        self._url = url
        self._header = header
        # For each skipped line, this holds how many rows Arrow had parsed before it.
        self._parsed_before: list[int] = []
        # These are the numbers and texts of the skipped lines that no batch has taken yet.
        self._waiting: list[tuple[int, str]] = []

    def note(self, row: pyarrow.csv.InvalidRow) -> str:
        """Record a line, and tell Arrow to skip it."""
        self._parsed_before.append(row.number - self._header.line - len(self._parsed_before))
        self._waiting.append((row.number, row.text))
        return "skip"

    def lines_of(self, first: int, count: int) -> pl.Series:
        """The file's line numbers for a run of parsed rows, of which the header is row 0."""
        parsed = np.arange(first, first + count)
        skipped = np.searchsorted(self._parsed_before, parsed, side="right")
        return pl.Series(parsed + skipped + self._header.line)

    def account_in(self, batch: RowBatch) -> None:
        """Add the waiting lines to a batch: blank ones as left out, and the rest as set aside."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        rows = pl.DataFrame(waiting, schema={"line": pl.Int64, "text": pl.String}, orient="row")
        _refuse_open_quotes(self._url, self._header, rows["line"], rows["text"], None)
        uneven = RowBatch(rows.rename({"text": "$text"}).with_columns(file=pl.lit(self._url)))
        blank = pl.col("$text").str.strip_chars(f" \t\r\x1a{self._header.separator}") == ""
        uneven.leave_out("blank line", blank)
        fault = f"it does not have the header's {len(self._header.names)} cells"
        uneven.put_aside({fault: pl.col("line").is_not_null()})
        batch.left_out += uneven.left_out
        batch.set_aside += uneven.set_aside


def _refuse_open_quotes(
    url: str, header: Header, lines: pl.Series, cells: pl.Series, column: int | None
) -> None:
    """Refuse a stray quote, which turns the rows below it into one cell, where they would vanish.

    Unlike a note of several lines, such a cell holds just the rest of its own row, and then a
    whole row or the start of one. With no `column`, the cells are whole uneven lines, and any
    line break in them is refused.
    """
    contents = cells.cast(pl.Binary)
    has_break = contents.bin.contains(b"\n")
    if not has_break.any():
        return
    last = len(header.names) - 1
    separator = header.separator.encode()
    for line, content in zip(lines.filter(has_break), contents.filter(has_break), strict=True):
        first_line, second_line = content.split(b"\n", 2)[:2]
        if column is None or (
            first_line.count(separator) == last - column
            and second_line.count(separator) in (column, last)
        ):
            raise DataError(
                f"{url}, line {line}: a quote opens a cell and runs on over the rows below. "
                "Close the quote, or set `quoting: false` if this file quotes no cell."
            )


@contextmanager
def _decoding(url: str, encoding: str) -> Iterator[None]:
    """Turn the decoders' and Arrow's errors into messages that say which option to set."""
    wrong_encoding = DataError(
        f"{url} is not {encoding} text. If it is no text file, give it its own ending, such as "
        ".parquet, .xlsx or .csv.gz. Set `encoding` if it is one (Windows saves cp1252 or utf-16)."
    )
    try:
        yield
    except UnicodeError, csv.Error:
        raise wrong_encoding from None
    except DataError as error:
        if "invalid UTF8" in str(error):
            raise wrong_encoding from None
        if "straddling" in str(error):
            raise DataError(
                f"{url} has a row of over {_BLOCK_BYTES >> 20} MiB. Look for an unclosed quote, "
                "or set `quoting: false` if this file quotes no cell."
            ) from None
        raise
