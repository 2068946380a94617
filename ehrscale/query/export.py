"""Writing a stream of tables to a file or to standard output."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import IO

import polars as pl
from scipy.sparse import csr_matrix
lazy import pyarrow.parquet as pq
lazy from scipy.io import mmwrite

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute, cause_of, is_io_error, resolve

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"


def write_tables(tables: Iterable[pl.DataFrame], location: str | os.PathLike[str]) -> int:
    """Stream tables into one file.

    Args:
        tables: At least one. All have the same columns.
        location: A path or a URL that ends in `.parquet`, `.csv` or `.json`.

    Returns:
        The number of rows written.
    """
    writers = {".parquet": _write_parquet, ".csv": write_csv, ".json": write_json}
    suffix = os.path.splitext(location)[1].lower()
    if suffix not in writers:
        raise SpecError(f"Cannot tell the format of {location}. End it in {' or '.join(writers)}.")
    with replacing(location) as file:
        return writers[suffix](tables, file)


@contextmanager
def replacing(location: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write a user's file whole or not at all.

    Args:
        location: A path or a URL. If writing fails, a file that is already there stays as it was.

    Yields:
        A temporary file beside it, which takes its place at the end.

    Raises:
        SpecError: If it cannot be written.
    """
    filesystem, path = resolve(absolute(location))
    unfinished = f"{path}.{uuid.uuid4().hex[:8]}.unfinished"
    with _explaining_io_errors(location):
        if filesystem.isdir(path):
            raise IsADirectoryError("it is a folder")
        try:
            with filesystem.open(unfinished, "wb") as file:
                yield file
            filesystem.mv(unfinished, path)
        except BaseException:
            with suppress(Exception):
                filesystem.rm_file(unfinished)
            raise


def make_folder(url: str) -> None:
    """Create a local folder and its parents.

    Args:
        url: An absolute path. For a URL nothing is done, since object stores have no folders.
    """
    if "://" not in url:
        with _explaining_io_errors(url):
            os.makedirs(url, exist_ok=True)


@contextmanager
def _explaining_io_errors(location: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_io_error(error):
            raise
        raise SpecError(f"Cannot write {location}: {cause_of(error)}. Check the path.") from None


def write_matrix_market(values: csr_matrix, location: str, *, pattern: bool = False) -> None:
    """Write a sparse matrix in the Matrix Market format.

    Args:
        values: Its stored zeros are written too.
        location: A path or a URL.
        pattern: Write only which cells are filled, and not their values.
    """
    with replacing(location) as file:
        mmwrite(
            SimpleNamespace(write=file.write),  # Given a file, SciPy seeks, which S3 cannot do.
            values,
            field="pattern" if pattern else "real",
            precision=9,  # Nine digits give back every float32.
            symmetry="general",  # Otherwise SciPy searches for symmetry.
        )


def _write_parquet(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    rows = 0
    writer = None
    try:
        for frame in tables:
            table = frame.to_arrow()
            if writer is None:
                writer = pq.ParquetWriter(file, table.schema, compression="zstd")
            writer.write_table(table)
            rows += len(frame)
    finally:
        if writer:
            writer.close()
    return rows


def write_csv(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """Stream tables as CSV with one header. Text that looks like a formula gets a leading `'`.

    Args:
        tables: All have the same columns.
        file: It is left open.

    Returns:
        The number of rows written.
    """
    rows = 0
    for number, frame in enumerate(tables):
        text_columns = [name for name, dtype in frame.schema.items() if dtype == pl.String]
        escaped = frame.with_columns(_escape_formulas(pl.col(name)) for name in text_columns)
        has_zone = any(getattr(dtype, "time_zone", None) for dtype in frame.dtypes)
        time_format = f"{_TIME_FORMAT}%:z" if has_zone else _TIME_FORMAT
        text = escaped.write_csv(include_header=number == 0, datetime_format=time_format)
        file.write(text.encode())
        rows += len(frame)
    return rows


def write_json(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """Stream tables as one JSON array, with an object for each row.

    Args:
        tables: All have the same columns.
        file: It is left open.

    Returns:
        The number of rows written.
    """
    rows = 0
    file.write(b"[")
    for frame in tables:
        if not len(frame):
            continue
        objects = frame.write_json().removeprefix("[").removesuffix("]")
        if not objects.isascii():  # JSON allows these control characters, which a terminal obeys.
            objects = re.sub("[\x80-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", objects)
        if rows:
            file.write(b",\n")
        file.write(objects.encode())
        rows += len(frame)
    file.write(b"]\n")
    return rows


def _escape_formulas(cell: pl.Expr) -> pl.Expr:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    starts_formula = cell.str.contains(r"^(\s*[=+\-@]|[\t\r])")
    is_negative_number = cell.str.contains(r"^-\d+(\.\d+)?$")
    needs_escape = starts_formula & ~is_negative_number
    return pl.when(needs_escape).then("'" + cell).otherwise(cell).name.keep()
