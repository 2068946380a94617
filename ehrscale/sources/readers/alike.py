"""Small text files with one header, read as one table, as where each patient has a file.

Their lines are joined and split into cells at once, and each row then gets its own file and line
back. A file that needs any care, such as one with a cell of several lines, is read by itself.
"""

import io
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import COMPRESSIONS, is_text, other_format
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.readers.delimited import Header, find_header, is_underline, read_lines
from ehrscale.sources.readers.files import small_contents
from ehrscale.sources.readers.headers import Column
from ehrscale.sources.readers.listing import partition_cells


@dataclass
class AlikeFiles:
    """Consecutive files that have the same columns, in their header and in their path.

    Attributes:
        urls: The files.
        header: That of them all. None if this is one file, which is to be read by itself.
        top: The bytes with which each begins, up to the end of its header.
        contents: All the bytes of each.
    """

    urls: list[str]
    header: Header | None = None
    top: bytes = b""
    contents: list[bytes] = field(default_factory=list)

    def read(self, columns: Sequence[Column], spelling: Spelling) -> Generator[RowBatch]:
        """Read files that have a `header`.

        Args:
            columns: Those to read.
            spelling: How the files are written.

        Yields:
            The rows that `read_delimited` would give of one file after another.
        """
        assert self.header
        bodies = [_with_last_break(content)[len(self.top) :] for content in self.contents]
        lines_before = np.cumsum([0, *(body.count(b"\n") for body in bodies[:-1])])
        names = pl.Series(self.urls)
        first_line = self.header.line + 1

        def placed(rows: pl.DataFrame) -> pl.DataFrame:
            line = rows["line"].to_numpy()
            number = np.searchsorted(lines_before, line - first_line, "right") - 1
            file = names.cast(rows["file"].dtype).gather(number)
            return rows.with_columns(file=file, line=line - lines_before[number])

        text = io.BytesIO(b"".join([self.top, *bodies]))
        for batch in read_lines(self.urls[0], text, self.header, columns, spelling):
            batch.rows = placed(batch.rows)
            batch.set_aside = list(map(placed, batch.set_aside))
            yield batch


def alike_files(
    urls: Sequence[str], columns: Sequence[Column], spelling: Spelling
) -> Iterator[AlikeFiles]:
    """Divide a piece's files into those that can be read as one.

    Args:
        urls: The files.
        columns: Their names help to find a header.
        spelling: How the files are written.

    Yields:
        Every file, in order.
    """
    contents = small_contents(urls)
    run = None
    for url in urls:
        content = contents.get(url)
        if run and content and _goes_on(run, url, content):
            run.urls.append(url)
            run.contents.append(content)
            continue
        if run:
            yield run
        run = _begin(url, content, columns, spelling)
    if run:
        yield run


def _begin(
    url: str, content: bytes | None, columns: Sequence[Column], spelling: Spelling
) -> AlikeFiles:
    if not (content and _is_plain_text(url)):
        return AlikeFiles([url])
    header = find_header(url, columns, spelling)
    top = b"".join(content.splitlines(keepends=True)[: header.line])
    if top.endswith(b"\n") and _has_a_row_in_each_line(content, header, len(top)):
        return AlikeFiles([url], header, top, [content])
    return AlikeFiles([url])


def _goes_on(run: AlikeFiles, url: str, content: bytes) -> bool:
    return (
        run.header is not None
        and content.startswith(run.top)
        and _is_plain_text(url)
        and partition_cells(url).keys() == partition_cells(run.urls[0]).keys()
        and _has_a_row_in_each_line(content, run.header, len(run.top))
    )


def _is_plain_text(url: str) -> bool:
    return is_text(url) and not (url.lower().endswith(COMPRESSIONS) or other_format(url))


def _has_a_row_in_each_line(content: bytes, header: Header, start: int) -> bool:
    """Whether a file is UTF-8, and its lines from `start` on mean the same below another's."""
    if header.encoding != "utf-8" or b"\0" in content:
        return False
    if not (content.isascii() or content.decode(errors="replace").encode() == content):
        return False
    if b"\r" in content and content.count(b"\r") != content.count(b"\r\n"):
        return False
    if header.quoting and b'"' in content:
        edge = re.escape(header.separator.encode()) + b"\r\n"
        quoted_cell = rb'(?<![^%b])"[^"\r\n]*"(?![^%b])' % (edge, edge)
        if b'"' in re.sub(quoted_cell, b"", content[start:]):
            return False
    first_line = io.BytesIO(content[start:]).readline()
    return not is_underline(first_line.decode(), header.separator)


def _with_last_break(content: bytes) -> bytes:
    return content if content.endswith(b"\n") else content + b"\n"
