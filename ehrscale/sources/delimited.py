"""CSV and its kin, streamed as text. Type inference would turn `007` into 7."""

import csv
import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from ehrscale.errors import DataError
from ehrscale.sources.base import Batch
from ehrscale.sources.columns import Column, locate, looks_like_names, plain
from ehrscale.sources.files import encoding_of, opened

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    line: int
    encoding: str


@dataclass(frozen=True)
class TextFile:
    url: str
    encoding: str | None
    content: bytes | None = None  # Of a sheet of a workbook.

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return opened(self.url, unpack=True) if self.content is None else io.BytesIO(self.content)


def find_header(source: TextFile, columns: Sequence[Column]) -> Header:
    """The line and separator that give most of the wanted names, below any title."""
    wanted = {plain(column.name) for column in columns}
    with source.open() as file:
        head = file.read(_HEAD_BYTES)
    if is_cut := len(head) == _HEAD_BYTES:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"), 0)]
    if is_cut and not head:
        raise DataError(
            f"{source.url} has a first line of over {_HEAD_BYTES >> 20} MiB, the limit."
        )
    encoding = source.encoding or encoding_of(head)
    candidates = []
    with _decoding(source.url, encoding):
        lines = islice(io.TextIOWrapper(io.BytesIO(head), encoding), _LINES_BEFORE_HEADER)
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS if line.strip("\ufeff \t\n") else ():
                names = next(csv.reader([line.lstrip("\ufeff")], delimiter=separator))
                hits = len(wanted & set(map(plain, names)))
                header = Header(names, separator, number, encoding)
                candidates.append(
                    (
                        (
                            hits,
                            len(names) > 1,
                            hits or looks_like_names(names) * sum(map(bool, names)),
                        ),
                        header,
                    )
                )
            if candidates and max(score for score, _ in candidates)[0] >= max(len(wanted), 2):
                break
    if not candidates:
        raise DataError(f"{source.url} is empty. It needs a header line, at least.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_delimited(source: TextFile, columns: Sequence[Column]) -> Generator[Batch, None, None]:
    """Batches with `file`, `line` and a text column per role. An empty cell is null."""
    header = find_header(source, columns)
    url, encoding = source.url, header.encoding
    positions = locate(url, columns, header.names)
    names = [str(position) for position in range(len(header.names))]
    used = set(positions.values())
    uneven = _UnevenLines(url, header)
    with (
        _decoding(url, encoding),
        source.open() as file,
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
                    newlines_in_values=True,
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
                if b"\n" in (block[name].buffers()[2] or pa.py_buffer(b"")).to_pybytes():
                    _refuse_open_quotes(url, header, cells["line"], cells[name], position)
            batch = _tidied(url, cells.filter(pl.col("line") > header.line), positions)
            uneven.account_in(batch)
            if not (source.encoding or encoding.startswith("utf")):
                batch.encodings.add(encoding)
            yield batch


def _tidied(url: str, cells: pl.DataFrame, positions: dict[str, int]) -> Batch:
    def text(position: int) -> pl.Expr:
        stripped = pl.col(str(position)).str.strip_chars()
        return pl.when(stripped != "").then(stripped)

    roles = {role: text(position) for role, position in positions.items()}
    file = pl.lit(url, pl.Categorical)
    batch = Batch(cells.with_columns(**roles, file=file))
    if all(batch.rows[role].has_nulls() for role in roles):
        others = [name for name in cells.columns[:-1] if int(name) not in positions.values()]
        blank = [pl.col(role).is_null() for role in roles]
        blank += [pl.col(name).cast(pl.Binary).is_in([b"", b" "]) for name in others]
        batch.leave_out("blank line", pl.all_horizontal(blank))
    batch.rows = batch.rows.select("file", "line", *roles)
    return batch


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

    def account_in(self, batch: Batch) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        rows = pl.DataFrame(waiting, schema={"line": pl.Int64, "text": pl.String}, orient="row")
        _refuse_open_quotes(self._url, self._header, rows["line"], rows["text"], None)
        uneven = Batch(rows.rename({"text": "$text"}).with_columns(file=pl.lit(self._url)))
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
                "Close the quote or remove it."
            )


@contextmanager
def _decoding(url: str, encoding: str) -> Iterator[None]:
    wrong_encoding = DataError(
        f"{url} is not {encoding} text. Set `encoding` (Windows saves cp1252 or utf-16), "
        "or save the file as UTF-8 CSV."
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
                f"{url} has a row of over {_BLOCK_BYTES >> 20} MiB. Look for an unclosed quote."
            ) from None
        raise
