"""Writing a stream of tables to a file or to standard output."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import IO

import polars as pl
import pyarrow.parquet as pq
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute, cause_of, is_io_error, resolve

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"


def write_tables(tables: Iterable[pl.DataFrame], location: str | os.PathLike[str]) -> int:
    """Write Parquet or CSV, as the name says. Returns the rows written."""
    writers = {".parquet": write_parquet, ".csv": write_csv, ".json": write_json}
    suffix = os.path.splitext(location)[1].lower()
    if suffix not in writers:
        raise SpecError(f"Cannot tell the format of {location}. End it in {' or '.join(writers)}.")
    with replacing(location) as file:
        return writers[suffix](tables, file)


@contextmanager
def replacing(location: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write a user's file. If that fails, any file of that name stays as it was."""
    filesystem, path = resolve(absolute(location))
    unfinished = f"{path}.{uuid.uuid4().hex[:8]}.unfinished"
    with _explained(location):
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
    if "://" not in url:
        with _explained(url):
            os.makedirs(url, exist_ok=True)


@contextmanager
def _explained(location: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_io_error(error):
            raise
        raise SpecError(f"Cannot write {location}: {cause_of(error)}. Check the path.") from None


def write_matrix_market(values: csr_matrix, location: str, *, pattern: bool = False) -> None:
    from scipy.io import mmwrite

    with replacing(location) as file:
        # Nine digits give back every float32. Unasked, SciPy would look for symmetry.
        mmwrite(
            SimpleNamespace(write=file.write),  # It would seek, which S3 cannot.
            values,
            field="pattern" if pattern else "real",
            precision=9,
            symmetry="general",
        )


def write_parquet(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    rows, writer = 0, None
    try:
        for frame in tables:
            table = frame.to_arrow()
            writer = writer or pq.ParquetWriter(file, table.schema, compression="zstd")
            writer.write_table(table)
            rows += len(frame)
    finally:
        if writer:
            writer.close()
    return rows


def write_csv(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    rows = 0
    for number, frame in enumerate(tables):
        texts = [name for name, dtype in frame.schema.items() if dtype == pl.String]
        safe = frame.with_columns(_as_text(pl.col(name)) for name in texts)
        file.write(
            safe.write_csv(include_header=number == 0, datetime_format=_TIME_FORMAT).encode()
        )
        rows += len(frame)
    return rows


def write_json(tables: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """One array of objects."""
    rows = 0
    file.write(b"[")
    for frame in filter(len, tables):
        objects = frame.write_json()[1:-1]
        if not objects.isascii():  # JSON lets these control characters through to a terminal.
            objects = re.sub("[\x80-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", objects)
        file.write(b",\n" * bool(rows) + objects.encode())
        rows += len(frame)
    file.write(b"]\n")
    return rows


def _as_text(cell: pl.Expr) -> pl.Expr:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    is_formula = cell.str.contains(r"^(\s*[=+\-@]|[\t\r])") & ~cell.str.contains(r"^-\d+(\.\d+)?$")
    return pl.when(is_formula).then("'" + cell).otherwise(cell).name.keep()
