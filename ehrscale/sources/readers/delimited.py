"""CSV and its kin, streamed as text. Type inference would turn `007` into 7."""

import csv
import io
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from ehrscale.core.errors import DataError
from ehrscale.sources.base import RowBatch
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import tidy_text
from ehrscale.sources.readers.files import encoding_of, opened
from ehrscale.sources.readers.headers import LINES_BEFORE_HEADER, Column, best_header, locate

_SEPARATORS = ",;\t|"
# OHDSI's vocabularies come with no quoting, and some of their names start with a quote.
_ATHENA_HEADER = re.compile(r"concept_id\tconcept_(synonym_)?name\t", re.IGNORECASE)
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    line: int
    encoding: str
    quoting: bool


def find_header(url: str, columns: Sequence[Column], spelling: Spelling) -> Header:
    """The line and the separator that give most of the wanted names.

    The names decide, where a sniffer would have to guess: on `id;Wert, roh`, Python's takes
    the comma and CleverCSV takes none.
    """
    with opened(url, unpack=True) as file:
        head = file.read(_HEAD_BYTES)
    if len(head) == _HEAD_BYTES and b"\0" not in head:  # UTF-8 is not to end within a character.
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"), 0)]
        if not head:
            raise DataError(f"{url} has a first line of over {_HEAD_BYTES >> 20} MiB, the limit.")
    encoding = spelling.encoding or encoding_of(head)

    def candidates() -> Iterator[tuple[list[str], Header]]:
        text = io.TextIOWrapper(io.BytesIO(head), encoding)
        for number, line in enumerate(islice(text, LINES_BEFORE_HEADER), 1):
            line = line.lstrip("\ufeff")
            if "\0" in line and number == 1:
                raise UnicodeError
            quoting = spelling.quoting
            if quoting is None:
                quoting = not _ATHENA_HEADER.match(line)
            for separator in _SEPARATORS if line.strip() else ():
                names = next(csv.reader([line], delimiter=separator))
                yield names, Header(names, separator, number, encoding, quoting)

    with _decoding(url, encoding):
        return best_header(url, candidates(), columns)


def read_delimited(
    url: str, columns: Sequence[Column], spelling: Spelling
) -> Generator[RowBatch, None, None]:
    """Batches with `file`, `line` and a text column per role. An empty cell is null."""
    header = find_header(url, columns, spelling)
    encoding = header.encoding
    positions = locate(url, columns, header.names)
    names = [str(position) for position in range(len(header.names))]
    used = set(positions.values())
    uneven = _UnevenLines(url, header)
    with (
        _decoding(url, encoding),
        opened(url, unpack=True) as file,
        closing(
            pyarrow.csv.open_csv(
                file,
                # Arrow numbers the uneven lines only when it has one thread.
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    column_names=names,
                    skip_rows=header.line - 1,
                    encoding=encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.separator,
                    quote_char='"' if header.quoting else False,
                    newlines_in_values=header.quoting,
                    ignore_empty_lines=False,
                    invalid_row_handler=uneven.note,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types={
                        name: pa.string() if int(name) in used else pa.binary() for name in names
                    }
                ),
            )
        ) as blocks,
    ):
        parsed = 0
        for block in blocks:
            cells = pl.DataFrame(block).with_columns(line=uneven.lines_of(parsed, len(block)))
            parsed += len(block)
            for position, name in enumerate(names):
                content = np.frombuffer(block[name].buffers()[2] or b"", np.int8)
                # The least byte shows what there is to tidy, far sooner than tidying would.
                least = content.min(initial=127)
                if least <= ord("\n") and ord("\n") in content:
                    _refuse_open_quotes(url, header, cells["line"], cells[name], position)
                if least <= ord(" ") and position in used:
                    cells = cells.with_columns(tidy_text(pl.col(name), is_ascii=least >= 0))
            batch = _with_roles(url, cells.filter(pl.col("line") > header.line), positions)
            batch.separator = header.separator
            _leave_out_headers(batch, {role: header.names[at] for role, at in positions.items()})
            _leave_out_underline(batch, header, list(positions))
            uneven.account_in(batch)
            if not (spelling.encoding or encoding.startswith("utf")):
                batch.encodings.add(encoding)
            yield batch


def _with_roles(url: str, cells: pl.DataFrame, positions: dict[str, int]) -> RowBatch:
    roles = {role: pl.when(pl.col(str(at)) != "").then(str(at)) for role, at in positions.items()}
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


def _leave_out_underline(batch: RowBatch, header: Header, roles: Sequence[str]) -> None:
    """sqlcmd draws a line of dashes below the header."""
    if len(batch.rows) and batch.rows["line"][0] == header.line + 1:
        are_dashes = [pl.col(role).str.contains("^-+$") for role in roles]
        is_underline = pl.all_horizontal(pl.col("line") == header.line + 1, *are_dashes)
        batch.leave_out("line of dashes", is_underline)


class _UnevenLines:
    """The lines that Arrow skips because they have more or fewer cells than the header."""

    def __init__(self, url: str, header: Header) -> None:
        self._url, self._header = url, header
        self._parsed_before: list[int] = []
        self._waiting: list[tuple[int, str]] = []

    def note(self, row: pyarrow.csv.InvalidRow) -> str:
        self._parsed_before.append(row.number - self._header.line - len(self._parsed_before))
        self._waiting.append((row.number, row.text))
        return "skip"

    def lines_of(self, first: int, count: int) -> pl.Series:
        parsed = np.arange(first, first + count)
        skipped = np.searchsorted(self._parsed_before, parsed, side="right")
        return pl.Series(parsed + skipped + self._header.line)

    def account_in(self, batch: RowBatch) -> None:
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
    """A stray quote turns the rows below it into one cell, where they would vanish.

    Unlike a note of several lines, such a cell holds just the rest of its own row, and then
    a whole row or the start of one.
    """
    has_lines = cells.cast(pl.Binary).bin.contains(b"\n")
    if not has_lines.any():
        return
    last = len(header.names) - 1
    for line, cell in zip(
        lines.filter(has_lines), cells.cast(pl.Binary).filter(has_lines), strict=True
    ):
        own, below = cell.split(b"\n", 2)[:2]
        rest, start = (text.count(header.separator.encode()) for text in (own, below))
        if column is None or (rest == last - column and start in (column, last)):
            raise DataError(
                f"{url}, line {line}: a quote opens a cell and runs on over the rows below. "
                "Close the quote, or set `quoting: false` if this file quotes no cell."
            )


@contextmanager
def _decoding(url: str, encoding: str) -> Iterator[None]:
    wrong_encoding = DataError(
        f"{url} is not {encoding} text. If it is no text file, give it its own ending, such as "
        ".parquet, .xlsx or .csv.gz. Set `encoding` if it is one (Windows saves cp1252 or utf-16)."
    )
    try:
        yield
    except (UnicodeError, csv.Error):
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
