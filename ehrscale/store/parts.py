"""Immutable data files. Every byte read is checked first.

There is a checksum per MiB, so that a query can check the little that it reads.
"""

import io
import logging
import math
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ehrscale.core.errors import StoreError
from ehrscale.store.files import Files
from ehrscale.store.manifest import Part

_log = logging.getLogger(__name__)

PARTS = "parts"
DAMAGED = "damaged"  # The folder that has an empty file named after each part that failed.
_BLOCK_BYTES = 1 << 20  # The bytes that one checksum covers.
_DIGITS_PER_CHECKSUM = 16


class Parts:
    """Writes and reads a store's data files, each of which is known by a `Part` record.

    Reading one that is missing, truncated or altered raises a `StoreError`.

    Attributes:
        files: The store.
    """

    def __init__(self, files: Files) -> None:
        self.files = files

    @contextmanager
    def writing(self, kind: str, suffix: str, *, durable: bool = True) -> Iterator[PartWriter]:
        """Stream into a new part.

        Args:
            kind: The folder under `parts/`, such as `events`.
            suffix: The file's extension, without the dot.
            durable: Whether it must be on disk when the block ends, and so before any receipt or
                manifest can name it. Only scratch data goes without.

        Yields:
            The open file. After the block, its `part` method gives the record.
        """
        # A cancelled task can run on beside its replacement, so no two attempts share a name.
        path = f"{PARTS}/{kind}/{uuid.uuid4().hex}.{suffix}"
        with self.files.writing(path, durable=durable) as file:
            yield PartWriter(path, file)

    def write_tables(
        self, kind: str, schema: pa.Schema, tables: Iterable[pa.Table], **options: Any
    ) -> Part:
        """Write Arrow tables as one Parquet file.

        Args:
            kind: The folder under `parts/`, such as `events`.
            schema: That of all the tables.
            tables: Each starts a row group, and is written before the next is asked for.
            options: Passed on to `pyarrow.parquet.ParquetWriter`.

        Returns:
            The new part.
        """
        rows = 0
        with (
            self.writing(kind, "parquet") as sink,
            # Arrow's own schema is left out so that other tools see plain Parquet types.
            pq.ParquetWriter(sink, schema, store_schema=False, **options) as writer,
        ):
            for table in tables:
                writer.write_table(table)
                rows += table.num_rows
        return sink.part(rows)

    def write_frame(self, kind: str, frame: pl.DataFrame) -> Part:
        """Write a table as compact Parquet.

        Args:
            kind: The folder under `parts/`, such as `events`.
            frame: What `read_frame` is to give back.

        Returns:
            The new part.
        """
        table = frame.rechunk().to_arrow()
        return self.write_tables(kind, table.schema, [table], compression="zstd")

    def write_bytes(self, kind: str, suffix: str, content: bytes, rows: int) -> Part:
        """Write a file that is no table, such as a model.

        Args:
            kind: The folder under `parts/`, such as `events`.
            suffix: The file's extension, without the dot.
            content: The whole file.
            rows: What the record is to give as its `rows`.

        Returns:
            The new part.
        """
        with self.writing(kind, suffix) as sink:
            sink.write(content)
        return sink.part(rows)

    def open(self, part: Part) -> PartReader:
        """Open a part as a file.

        Args:
            part: Its record.

        Returns:
            A seekable reader, for one thread. Nothing is fetched until it is read.
        """
        return PartReader(self.files, part)

    def open_parquet(self, part: Part, dictionaries: Sequence[str] = ()) -> pq.ParquetFile:
        """Open a Parquet part, to read only some of its columns or row groups.

        Args:
            part: Its record.
            dictionaries: The text columns to read as dictionary arrays.

        Returns:
            A file to read with `use_threads=False`: Dask owns the threads, and the reader
            beneath has one position.
        """
        return pq.ParquetFile(self.open(part), read_dictionary=dictionaries, pre_buffer=False)

    def read_frame(self, part: Part, columns: list[str] | None = None) -> pl.DataFrame:
        """Read a Parquet part. All of it is fetched and checked.

        Args:
            part: Its record.
            columns: Those to decode. None means all.

        Returns:
            Its rows, in their stored order.
        """
        return pl.read_parquet(bytes(self.open(part).read()), columns=columns)

    def verify(self, part: Part) -> None:
        """Check every byte of a part. One that was restored from a backup is trusted again.

        Args:
            part: Its record.

        Raises:
            StoreError: If it is missing, truncated or altered.
        """
        reader = self.open(part)
        while reader.read(16 * _BLOCK_BYTES):
            pass
        if posixpath.basename(part.path) in self.files.names(DAMAGED):
            with suppress(StoreError):
                self.files.delete([_damage_marker(part)])

    def intact(self, parts: Sequence[Part]) -> bool:
        """Check cheaply, without reading them, that parts can be reused.

        Args:
            parts: Their records.

        Returns:
            Whether all are there at their recorded size, and none has failed a checksum.
        """
        if not parts:
            return True
        try:
            sizes = self.files.sizes([part.path for part in parts])
        except FileNotFoundError:
            return False
        damaged = set(self.files.names(DAMAGED))
        if any(posixpath.basename(part.path) in damaged for part in parts):
            return False
        return sizes == [part.size for part in parts]


def _damage_marker(part: Part) -> str:
    return f"{DAMAGED}/{posixpath.basename(part.path)}"


class PartWriter(io.RawIOBase):
    """A file that computes its checksums as it is written."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._size = 0
        self._hashers: list[xxhash.xxh3_64] = []  # One for each block.

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        self._file.write(content)
        rest = memoryview(content)
        while rest:
            if self._size % _BLOCK_BYTES == 0:
                self._hashers.append(xxhash.xxh3_64())
            room = _BLOCK_BYTES - self._size % _BLOCK_BYTES
            self._hashers[-1].update(rest[:room])
            self._size += min(room, len(rest))
            rest = rest[room:]
        return len(content)

    def part(self, rows: int) -> Part:
        """Describe the finished file.

        Args:
            rows: How many it holds, which its bytes do not show.

        Returns:
            The record by which to read it.
        """
        checksum = "".join(hasher.hexdigest() for hasher in self._hashers)
        return Part(path=self._path, rows=rows, size=self._size, checksum=checksum)


class PartReader(io.RawIOBase):
    """A file that fetches whole blocks, and checks them before it gives out any of their bytes."""

    def __init__(self, files: Files, part: Part) -> None:
        self._files = files
        self._part = part
        self._position = 0
        # The checked blocks that were fetched last, and their offset in the file.
        self._buffer = memoryview(b"")
        self._buffer_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._part.size
        self._position = offset
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        end = self._part.size if size < 0 else min(start + size, self._part.size)
        if not self._buffer_start <= start <= end <= self._buffer_start + len(self._buffer):
            self._fetch(start // _BLOCK_BYTES, math.ceil(end / _BLOCK_BYTES))
        self._position = end
        return self._buffer[start - self._buffer_start : end - self._buffer_start]

    def _fetch(self, first: int, stop: int) -> None:
        """Read and check the blocks from `first` up to `stop`, and make them the buffer."""
        start = first * _BLOCK_BYTES
        # Asking for one byte more than there should be shows a file that has grown.
        end = min(stop * _BLOCK_BYTES, self._part.size + 1)
        content = memoryview(self._read_unchecked(start, end))
        blocks = (
            content[offset : offset + _BLOCK_BYTES]
            for offset in range(0, len(content), _BLOCK_BYTES)
        )
        actual = "".join(xxhash.xxh3_64_hexdigest(block) for block in blocks)
        expected = self._part.checksum[first * _DIGITS_PER_CHECKSUM : stop * _DIGITS_PER_CHECKSUM]
        if actual != expected:
            _log.info("%s fails its checksum, so no run will reuse it.", self._part.path)
            with suppress(StoreError):  # A reader may have no right to write.
                self._files.replace(_damage_marker(self._part), b"")
            raise self._damage_error("is truncated or altered: its checksum fails")
        self._buffer = content
        self._buffer_start = start

    def _read_unchecked(self, start: int, end: int) -> bytes:
        try:
            return self._files.read(self._part.path, start, end)
        except FileNotFoundError:
            raise self._damage_error("is missing") from None
        except StoreError:
            # Object stores refuse a range that lies past the end of a truncated file.
            if self._files.sizes([self._part.path]) != [self._part.size]:
                return b""
            raise

    def _damage_error(self, fault: str) -> StoreError:
        return StoreError(
            f"{self._files.url_of(self._part.path)} {fault}. Restore it from a backup, or run "
            "the pipeline again to rebuild it in a new version."
        )
