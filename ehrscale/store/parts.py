"""Immutable data files. Every byte read is checked first.

There is a checksum per MiB, so that a query can check the little that it reads.
"""

import io
import logging
import math
import posixpath
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import IO, Any, NoReturn

import xxhash
from cachetools import LRUCache
lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from ehrscale.core.errors import StoreError
from ehrscale.store.files import Files
from ehrscale.store.records import Part

_log = logging.getLogger(__name__)

PARTS = "parts"
DAMAGED = "damaged"  # The folder that has an empty file named after each part that failed.
_PAGE_BYTES = 1 << 20  # The bytes that one checksum covers.
_DIGITS_PER_CHECKSUM = 16
_CACHED_BYTES = 1 << 28


class Parts:
    """Writes and reads a store's data files, each of which is known by a `Part` record.

    Reading one that is missing, truncated or altered raises a `StoreError`.

    Attributes:
        files: The store.
    """

    def __init__(self, files: Files) -> None:
        self.files = files
        self._decoded = LRUCache[Hashable, Any](_CACHED_BYTES, getsizeof=attrgetter("nbytes"))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Parts], tuple[Files]]:
        return Parts, (self.files,)

    def cached[DecodedT](self, key: Hashable, decode: Callable[[], DecodedT]) -> DecodedT:
        """Decode a small part that many tasks need, such as an index, only once.

        Args:
            key: Names the result, as the part's path does.
            decode: Reads it. The result must state its size in `nbytes`, and never be changed.

        Returns:
            What `decode` gives, or gave earlier.
        """
        with self._lock:
            decoded: DecodedT | None = self._decoded.get(key)
        if decoded is None:
            decoded = decode()
            with self._lock, suppress(ValueError):  # It may be larger than the whole cache.
                self._decoded[key] = decoded
        return decoded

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
        return PartReader(self, part)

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

    def read_unchecked(self, part: Part, starts: list[int], ends: list[int]) -> list[bytes]:
        """Fetch ranges of a part, for a caller that has checksums of them.

        Args:
            part: Its record.
            starts: The offset of each range's first byte.
            ends: The offset after its last.

        Returns:
            The bytes of each, which are too few if the file is truncated.
        """
        try:
            return self.files.read_ranges(part.path, starts, ends)
        except FileNotFoundError:
            raise self._damage_error(part, "is missing") from None
        except StoreError:
            # Object stores refuse a range that lies past the end of a truncated file.
            if self.files.sizes([part.path]) != [part.size]:
                return [b""] * len(starts)
            raise

    def refuse_damaged(self, part: Part) -> NoReturn:
        """Mark a part whose checksum has failed, so that no run reuses it, and raise the error.

        Args:
            part: Its record.
        """
        _log.info("%s fails its checksum, so no run will reuse it.", part.path)
        with suppress(StoreError):  # A reader may have no right to write.
            self.files.replace(_damage_marker(part), b"")
        raise self._damage_error(part, "is truncated or altered: its checksum fails")

    def verify(self, part: Part) -> None:
        """Check every byte of a part. One that was restored from a backup is trusted again.

        Args:
            part: Its record.

        Raises:
            StoreError: If it is missing, truncated or altered.
        """
        reader = self.open(part)
        while reader.read(16 * _PAGE_BYTES):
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

    def _damage_error(self, part: Part, fault: str) -> StoreError:
        return StoreError(
            f"{self.files.url_of(part.path)} {fault}. Restore it from a backup, or run "
            "the pipeline again to rebuild it in a new version."
        )


def _damage_marker(part: Part) -> str:
    return f"{DAMAGED}/{posixpath.basename(part.path)}"


class PartWriter(io.RawIOBase):
    """A file that computes its checksums as it is written."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._size = 0
        self._hashers: list[xxhash.xxh3_64] = []  # One for each page.

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        self._file.write(content)
        rest = memoryview(content)
        while rest:
            if self._size % _PAGE_BYTES == 0:
                self._hashers.append(xxhash.xxh3_64())
            room = _PAGE_BYTES - self._size % _PAGE_BYTES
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
    """A file that fetches whole pages, and checks them before it gives out any of their bytes."""

    def __init__(self, parts: Parts, part: Part) -> None:
        self._parts = parts
        self._part = part
        self._position = 0
        # The checked pages that were fetched last, and their offset in the file.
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
            self._fetch(start // _PAGE_BYTES, math.ceil(end / _PAGE_BYTES))
        self._position = end
        return self._buffer[start - self._buffer_start : end - self._buffer_start]

    def _fetch(self, first: int, stop: int) -> None:
        """Read and check the pages from `first` up to `stop`, and make them the buffer."""
        start = first * _PAGE_BYTES
        # Asking for one byte more than there should be shows a file that has grown.
        end = min(stop * _PAGE_BYTES, self._part.size + 1)
        content = memoryview(self._parts.read_unchecked(self._part, [start], [end])[0])
        pages = (
            content[offset : offset + _PAGE_BYTES] for offset in range(0, len(content), _PAGE_BYTES)
        )
        actual = "".join(xxhash.xxh3_64_hexdigest(page) for page in pages)
        expected = self._part.checksum[first * _DIGITS_PER_CHECKSUM : stop * _DIGITS_PER_CHECKSUM]
        if actual != expected:
            self._parts.refuse_damaged(self._part)
        self._buffer = content
        self._buffer_start = start
